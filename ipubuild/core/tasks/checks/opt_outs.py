"""A rule's `[gate]`, which names the checks that a task for the whole project leaves out."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ipubuild.core.errors import BuildError
from ipubuild.core.tables import Table
from ipubuild.core.tasks.checks.outcome import Outcome
from ipubuild.core.tasks.checks.products import Products

CHECKS = ("check", "repro", "validate", "figures", "compare")


def skipped(check: str, name: str, settings: Mapping[str, Any]) -> Outcome | None:
    """Returns the check's outcome if the target opts out of it. `settings` are the target's, or its rule."""
    if Table(dict(settings), f"rules/{name}.toml").table("gate").only(*CHECKS).each(bool).get(check, True):
        return None
    why = f"the rule opts out, with {check} = false in [gate]"
    return Outcome("skipped", why, facts={"opted_out": True})


def free_to_change(products: Products, check: str) -> set[str]:
    """Returns the names of the stages that they are built on, and whose own targets opt out of a check."""
    outputs = []
    for other in products.project.reached(products.target)[1:]:
        with suppress(BuildError):  # A slip in its `[gate]` is for its own checks to report.
            outputs += [other.outputs] if skipped(check, other.name, other.settings) else []
    return {visit.node.name for visit in products.engine.graph(outputs, across_targets=False)}
