"""A rule's `[gate]`, which names the checks that a task for the whole project leaves out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError
from ipubuild.core.tables import Table
from ipubuild.core.tasks.checks.outcome import Outcome
from ipubuild.core.tasks.context import Context

CHECKS = ("check", "repro", "validate", "compare")


def skipped(check: str, name: str, settings: Mapping[str, Any]) -> Outcome | None:
    """Returns the check's outcome if the target opts out of it. `settings` are the target's, or its rule."""
    if Table(dict(settings), f"rules/{name}.toml").table("gate").only(*CHECKS).each(bool).get(check, True):
        return None
    why = f"the rule opts out, with {check} = false in [gate]"
    return Outcome("skipped", why, facts={"opted_out": True})


def first_changed(context: Context, target: Target, check: str, changed: Sequence[str]) -> str:
    """Picks the stage to name. One of a target that opts out is expected to change, and so says little."""
    outputs = []
    for other in context.project.reached(target)[1:]:
        with suppress(BuildError):  # A slip in its `[gate]` is for its own checks to report.
            outputs += [other.outputs] if skipped(check, other.name, other.settings) else []
    expected = {visit.node.name for visit in context.engine.graph(outputs, across_targets=False)}
    return next((name for name in changed if name not in expected), changed[0])
