"""Migrates older checkpoints. In versions 1 to 3, recipes are in this project's encoding of plans."""

from collections.abc import Mapping
from typing import Any

from attrs import NOTHING, fields_dict, frozen

from ipubuild.core import codec
from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph.dump import dump
from ipubuild.ipu.compiler.graph.inputs import operator_of
from ipubuild.ipu.compiler.graph.ir import Apply, Graph
from ipubuild.ipu.compiler.mid.ir import Compute
from ipubuild.ipu.compiler.plan.planner import plan
from ipubuild.ipu.compiler.plan.recipe import Machine, parse
from ipubuild.ipu.compiler.search import mappings

Document = dict[str, Any]
_FIRST_ATTRIBUTES = {"attention": ["heads"], "reshape": [], "broadcast": [], "slice": ["axis", "start"]}


@frozen
class _Local:
    role: str
    coordinates: tuple[int, ...] = ()


@frozen
class _WorkSite:
    source: str
    local: _Local


def graph_text(graph: Graph) -> str:
    """As the first release wrote it in a context. A newer attribute shows unless it has its default."""

    def shown(node: Apply, attribute: str) -> bool:
        if node.op not in _FIRST_ATTRIBUTES or attribute in _FIRST_ATTRIBUTES[node.op]:
            return True
        default = fields_dict(ops.operator_class(node.op))[attribute].default
        return default is not NOTHING and getattr(operator_of(node), attribute) != default

    return dump(graph, shown)


def migrated(document: Document, graph: Graph, machine: Machine, scales: Mapping[str, int]) -> Document:
    old = dict(document)
    mapping, _ = old.pop("mapping", None), old.pop("mapping_checked", None)
    recipes = codec.structure([old.get("recipe"), *_list(old, "visited")], list[Document], "recipes")
    # What an ordinal names depends on the order of emission, so recipes that use one cannot be told apart.
    ordinal = old["version"] == 1 and any(_list(each, "cast_before_copies") for each in recipes)
    if ordinal or any("early_casts" in each for each in recipes):
        recipes = recipes[:1]

    def current(saved: Document) -> Document:
        recipe = _with_cast_storage(saved)
        sites, early = _list(recipe, "cast_before_copies"), _list(recipe, "early_casts")
        recipe = {
            key: value for key, value in recipe.items() if key not in ("cast_before_copies", "early_casts")
        }
        if old["version"] == 1 and (sites or early):
            sites = _named(sites, early, _casts(recipe, graph, machine, scales))
        decisions = parse(recipe | {"cast_before_copies": sorted({_site(site) for site in sites})})
        if mapping is not None:
            decisions = mappings.relabelled(decisions, graph, mappings.checked(mapping, machine.tiles))
        return decisions.as_json()

    recipe, *visited = map(current, recipes)
    return old | {"recipe": recipe, "visited": visited}


def _with_cast_storage(saved: Document) -> Document:
    recipe = dict(saved)
    if "in_place_casts" in recipe and "cast_storage" in recipe:
        raise BuildError("a recipe has both in_place_casts and cast_storage. Remove one.")
    in_place = codec.structure(recipe.pop("in_place_casts", None), bool | None, "in_place_casts")
    if in_place is not None:
        recipe["cast_storage"] = {"default": "ReuseIfSmaller" if in_place else "Separate"}
    return recipe


def _casts(
    recipe: Document, graph: Graph, machine: Machine, scales: Mapping[str, int]
) -> dict[str, list[str]]:
    mid = plan(graph, machine, scales, parse(recipe), drop_stale=True).mid
    casts: dict[str, list[str]] = {}
    for step in mid.steps:
        if isinstance(step, Compute) and step.kernel.kind == "cast":
            casts.setdefault(mid.values[step.site].operation, []).append(step.site)
    return casts


def _named(ordinals: list[Any], early: list[Any], casts: dict[str, list[str]]) -> list[str]:
    pairs = codec.structure(ordinals, list[tuple[str, int]], "cast_before_copies")
    for operation in codec.structure(early, list[str], "early_casts"):
        pairs += [(operation, ordinal) for ordinal in range(max(1, len(casts.get(operation, []))))]
    for operation, ordinal in pairs:
        if not 0 <= ordinal < len(casts.get(operation, [])):
            raise BuildError(f"a recipe moves cast {ordinal} of {operation!r}, and there is no such cast.")
    return [casts[operation][ordinal] for operation, ordinal in pairs]


def _site(site: Any) -> str:
    if isinstance(site, str):
        return site
    work = codec.structure(site, _WorkSite, "cast_before_copies")
    coordinates = f"[{','.join(map(str, work.local.coordinates))}]" if work.local.coordinates else ""
    return f"{work.source}:{work.local.role}{coordinates}"


def _list(table: Document, key: str) -> list[Any]:
    if not isinstance(value := table.get(key) or [], list):
        raise BuildError(f"{key} must be a list, not {value!r:.60}.")
    return value
