"""The stages that look for a plan that fits, after the first has not."""

from functools import partial
from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import note
from ipubuild.ipu.compiler import fit
from ipubuild.ipu.compiler.capacity import Shortage
from ipubuild.ipu.compiler.plan.planner import plan
from ipubuild.ipu.compiler.plan.recipe import parse
from ipubuild.ipu.stages.plan import Planning

ATTEMPTS = 6


@frozen
class Failure:
    recipe: dict[str, Any]
    shortage: Shortage


def recipe(planning: Planning, failures: list[Failure]) -> dict[str, Any]:
    """The first of `failures` is that of the rule's own plan, and is the error if nothing is left to try."""
    tried = [(parse(each.recipe), each.shortage) for each in failures]
    problem = planning.graph, planning.machine, planning.scales
    replan = partial(plan, *problem, diagnostic=planning.diagnostic, drop_stale=True)
    has_casts = planning.machine.precision == "fp8"
    if len(tried) > ATTEMPTS or (found := fit.next_recipe(replan, tried, has_casts)) is None:
        raise planning.refusal(failures[0].shortage)
    document = found.as_json()
    if failures[-1].shortage.cause == "tables":
        note("smaller tables")
    elif "budget" in document:
        note(f"a budget of {document['budget']:,} B for each operator")
    else:
        note("nothing hoisted or resident")
    return document


def chosen(recipe: dict[str, Any], further: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """`further` has the recipe that fits, if this one does not."""
    return next(iter(further.values()), recipe)
