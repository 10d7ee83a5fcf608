"""Matrices whose steps wait for their first reader, so that the two can agree on a grid."""

from collections.abc import Callable, Mapping, Sequence

from attrs import define

from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.chip.formats import Precision
from ipubuild.ipu.compiler.plan.grids import Grid
from ipubuild.ipu.compiler.plan.lower.views import View

# The grids in which a reader could use a matrix where it lies, and the cycles that each would cost it.
Wish = Mapping[Grid, int]


@define(eq=False)
class Deferred:
    """`costs` gives the cycles that it takes to have the matrix in each of some grids."""

    costs: Callable[[Sequence[Grid]], Ints]
    write: Callable[[Wish | None], View]
    precision: Precision = "fp16"
    written: View | None = None

    def view(self, wish: Wish | None = None) -> View:
        """With no wish, it will be sent on to some grid. With an empty one, any grid will do."""
        self.written = self.written or self.write(wish)
        return self.written

    def cheapest(self, wish: Wish) -> int:
        """The cycles of making it and reading it, in the best of these grids."""
        return int((self.costs([*wish]) + list(wish.values())).min())
