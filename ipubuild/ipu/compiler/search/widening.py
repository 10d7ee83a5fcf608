"""The recipes to try when the incumbent is not accurate enough: it, with products in FP16."""

from attrs import frozen

from ipubuild.ipu.compiler.plan.recipe import Recipe
from ipubuild.ipu.compiler.search import proposals
from ipubuild.ipu.compiler.search.candidates import Document
from ipubuild.ipu.compiler.search.problem import Problem


@frozen
class Widening:
    """`undoing` has the entries that would put its products back in FP8."""

    recipe: Document
    change: str
    undoing: tuple[str, ...]


def widenings(problem: Problem, recipe: Recipe) -> list[Widening]:
    """As many products as fit together, taking the cheapest first. Then each that fits alone."""
    incumbent = problem.planned(recipe)

    def widened(edit: proposals.Edit) -> tuple[int, Widening] | None:
        tried = problem.tried(incumbent.recipe.edited(edit))
        if tried is None or not problem.fits(tried[0]):
            return None
        undoing = proposals.entries(dict.fromkeys(edit, "fp8"))
        return tried[1], Widening(tried[0].recipe.as_json(), proposals.described(edit), undoing)

    singles = {
        path: found
        for path, made in sorted(incumbent.decisions.items())
        if proposals.is_precision(path) and "fp16" in made.others and (found := widened({path: "fp16"}))
    }
    paths = sorted(singles, key=lambda path: singles[path][0])
    joined: proposals.Edit = {}
    widest = []
    for path in paths:
        if found := widened(joined | {path: "fp16"}):
            joined, widest = joined | {path: "fp16"}, [found[1]]
    return widest + [singles[path][1] for path in paths if singles[path][1] not in widest]
