"""Sorts the entries of a recipe that a plan did not use into mistakes and entries that are only idle.

Which copies, casts and phases a plan has depends on the planner's defaults, which change between releases.
So an entry is idle, and no mistake, if its operator exists and could have such work.
"""

import re
from collections.abc import Collection

from ipubuild.core.errors import suggestion
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph.inputs import operator_of
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.ops._reduction import Reduction
from ipubuild.ipu.compiler.plan.choices import RecipeError
from ipubuild.ipu.compiler.plan.recipe import Path, Recipe, Site, site_in

_SWITCHES = ("fused", "folded", "transposed", "prefetch", "hoisted", "bands")
_OF_SUMS = ("partials",), ("sum",)
# The words of the roles that a plan may lack. A sum that a recipe names is kept, so it is not among them.
_ROLES = {
    *("left", "right", "pack", "cast", "product", "plain", "transposed"),
    *("x", "y", "bias", "gain", "tile", "statistics", "all"),
    *("part", "gather", "stacked", "stack", "further", "blocks", "fill", "recount"),
    *("qk", "pv", "v", "queries", "scores", "mask", "padding", "merge", "finish"),
    *("carried", "next", "invariant", "yield", "output", "operand", "convert"),
}


def idle(recipe: Recipe, decided: Collection[Path], graph: Graph) -> list[Path]:
    """The idle entries that a user would expect to have an effect. It raises a RecipeError for a mistake."""
    operators = {node.name for node in graph.applications()} | {loop.name for loop in graph.loops()}
    operators |= {*graph.results().values()}
    # A reduction has a grid only if the device's rows lie along one of its axes.
    reductions = (node for node in graph.applications() if isinstance(operator_of(node), Reduction))
    optional: set[Path] = {("plans", node.name, "grid") for node in reductions}
    # Nor does a product have a sum of its own, if the recipe has its reader do that.
    fused = {path[1] for path, value in recipe.entries if path[2:] == ("fused",) and value}
    sites = {path: Site.of(site_in(path) or "") for path, _ in recipe.entries}
    optional |= {path for path, site in sites.items() if site.operation in fused and site.role in _OF_SUMS}
    unused = [path for path, _ in recipe.entries if path not in decided]
    for path in unused:
        if path not in optional and not _could_apply(path, operators):
            raise _mistake(path, decided, operators)
    # A tile mapping gives a domain to every operator, whether or not it has any work.
    return [path for path in unused if path[:2] != ("owners", "operators")]


def _could_apply(path: Path, operators: Collection[str]) -> bool:
    if name := path[1] if path[0] == "resident" else site_in(path):
        site = Site.of(name)
        return site.operation in operators and all(map(_is_role, site.role))
    match path:
        case ("open_boundaries", name) | ("owners" | "cast_storage", "operators", name):
            return name in operators
        case ("plans", name, key) if name in operators:
            return key in _SWITCHES
        case ("plans", name, _):
            while name not in operators and _is_role(name.rpartition("/")[2]) and "/" in name:
                name = name.rpartition("/")[0]
            return name in operators
    return len(path) == 1


def _is_role(word: str) -> bool:
    return word.isdigit() or re.sub(r"\d+$", "", word) in {*_ROLES, *ops.names()} - {"sum"}


def _mistake(path: Path, decided: Collection[Path], operators: Collection[str]) -> RecipeError:
    at = 2 if path[0] in ("cast_storage", "owners") else 1
    names = {known[at] for known in decided if known[:at] == path[:at] and len(known) > at}
    if path[at] in names:
        keys = {known[-1] for known in decided if known[:-1] == path[:-1]}
        return RecipeError(path, f"does not apply to this operator's plan. {suggestion(path[-1], keys)}")
    complaint = "names nothing in this program (the sites task lists what there is)."
    return RecipeError(path[: at + 1], f"{complaint} {suggestion(path[at], names or operators)}")
