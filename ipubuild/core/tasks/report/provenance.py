"""Which bytes a page is about, and whether they are the ones in build/T/."""

import os
import time
from typing import Any

from ipubuild.core.declare.target import Target
from ipubuild.core.errors import listed
from ipubuild.core.store import origin
from ipubuild.core.tasks.checks.products import has_products, without_verdicts
from ipubuild.core.tasks.context import Context
from ipubuild.core.tasks.report.survey import Survey

MOST = 4


def describe(context: Context, survey: Survey | None) -> dict[str, Any]:
    checkout = origin.current(context.root, context.cache.folder, anonymous=True)
    return {
        "commit": checkout.get("commit"),
        "dirty": checkout.get("dirty"),
        "written": time.time(),
        "digests": survey.products.digests if survey and survey.products else {},
    } | _delivered(context, survey)


def _delivered(context: Context, survey: Survey | None) -> dict[str, Any]:
    """`misleads` says that someone who takes the files from there would not get what the page shows."""
    where = f"build/{context.target_name}/"
    folder = context.root / where
    if survey and survey.products:
        unjudged = Target(survey.target.name, without_verdicts(survey.target.outputs))
        stale = list(context.engine.delivery(unjudged).stale())
        if other := [name for name in stale if os.path.lexists(folder / name)]:
            text = f"{where} holds other bytes than this page describes: {listed(other, MOST)}."
            return {"delivered": text, "misleads": True}
        text = f"{where} lacks {listed(stale, MOST)}." if stale else f"{where} holds these bytes."
        return {"delivered": text, "misleads": False}
    if (survey is None or has_products(survey.target)) and any(folder.glob("*")):
        return {"delivered": f"{where} holds other bytes, from an earlier build.", "misleads": True}
    return {"delivered": "", "misleads": False}
