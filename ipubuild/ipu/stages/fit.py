"""The stages that look for a plan that fits, after the first has not."""

from itertools import islice
from typing import Any

from ipubuild.core.declare.results import note
from ipubuild.ipu.compiler import fit
from ipubuild.ipu.compiler.capacity import Shortage
from ipubuild.ipu.stages.plan import Planning

ATTEMPTS = 6


def recipe(planning: Planning, shortage: Shortage, attempt: int) -> dict[str, Any]:
    """`shortage` is that of the first plan, and is the error if there is nothing left to try."""
    start = planning.planned(drop_stale=True)
    recipes = fit.recipes(planning.graph, planning.machine, planning.scales, start, shortage)
    if attempt > ATTEMPTS or (found := next(islice(recipes, attempt - 1, None), None)) is None:
        raise planning.refusal(shortage)
    document = found.as_json()
    note(f"a budget of {document['budget']:,} B for each operator")
    return document


def chosen(recipe: dict[str, Any], further: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """`further` has the recipe that fits, if this one does not."""
    return next(iter(further.values()), recipe)
