"""A program that a search may attempt, and the edits that lead to it."""

from typing import Any

from attrs import evolve, frozen

from ipubuild.ipu.compiler.plan.planner import Planned
from ipubuild.ipu.compiler.search import proposals

Document = dict[str, Any]


@frozen
class Candidate:
    """`recipes` all build one program. The first is in normal form, and is the one to compile.

    `edits` has the entries of each edit that gives it, and `precisions` those that change a precision.
    `fits` is by the estimates.
    """

    recipes: tuple[Document, ...]
    estimate: int
    change: str
    edits: tuple[tuple[str, ...], ...] = ()
    precisions: tuple[str, ...] = ()
    fits: bool = True

    def merged(self, other: "Candidate") -> "Candidate":
        return evolve(self, recipes=self.recipes + other.recipes, edits=self.edits + other.edits)


def of_edit(incumbent: Planned, edit: proposals.Edit, edited: Planned, estimate: int) -> Candidate:
    recipes = tuple(each.as_json() for each in dict.fromkeys([edited.recipe, incumbent.recipe.edited(edit)]))
    edits = dict.fromkeys(map(proposals.entries, [edit, proposals.spelled_out(edit, incumbent, edited)]))
    precisions = proposals.entries({path: edit[path] for path in edit if proposals.is_precision(path)})
    return Candidate(recipes, estimate, proposals.described(edit), tuple(edits), precisions)
