"""Lowers a split projection, whose last columns are computed as the weights times the tokens.

Its other columns are computed as usual, at the same time and on other tiles.
"""

import math

import numpy as np
from attrs import astuple, evolve, frozen

from ipubuild.ipu.chip.calls import DOWN, MATRIX, ROW
from ipubuild.ipu.chip.chip import ceil_div, round_up
from ipubuild.ipu.compiler.mid.layout import Layout, cut, widest
from ipubuild.ipu.compiler.ops._lowering import Expression
from ipubuild.ipu.compiler.plan.grids import Problem, useful_parts
from ipubuild.ipu.compiler.plan.lower import fusion, products
from ipubuild.ipu.compiler.plan.lower.arrays import Stored
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred, Wish
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.operands import Operand, is_paired, prepared, send, wish_of
from ipubuild.ipu.compiler.plan.lower.sums import Sum
from ipubuild.ipu.compiler.plan.lower.views import View, view_of
from ipubuild.ipu.compiler.plan.prices import (
    PAIRABLE_ROWS,
)
from ipubuild.ipu.compiler.plan.setting import Format

_ADD = Expression("x + y", ("add",))
_FOR_EACH_ROW = 16  # Cycles to send it in two panels.


@frozen
class Split:
    """`x[batch, tokens, inner]` times the transpose of `weight[columns, inner]`.

    The columns from `start` on are the values. They get whole panels of tokens, the last of them filled up.
    """

    work: Work
    format: Format
    batch: int
    tokens: int
    inner: int
    columns: int
    start: int
    plain_tiles: int

    def write(self, x: View | Deferred, weight: View, adding: Work, bias: View | None) -> list[Stored]:
        """The other columns, if there are any, and the values. `adding` is where the bias is added."""
        *plain, turned = self._side_by_side(x, weight) if self.start else [self._alone(x, weight)]
        others = [self._added(adding, *side, bias, is_turned=False) for side in plain]
        values = self._added(adding / "transposed", *turned, bias, is_turned=True)
        return [
            *(Stored(each.reshaped(self.batch, self.tokens, self.start), 2) for each in others),
            Stored(values.reshaped(self._turned.rows, self.batch, self._filled_tokens).permuted(1, 0), 1),
        ]

    @property
    def _filled_tokens(self) -> int:
        return round_up(self.tokens, 16)

    @property
    def _plain(self) -> Problem:
        return Problem(1, self.batch * self.tokens, self.start, self.inner, self.format.precision)

    @property
    def _turned(self) -> Problem:
        return evolve(self._plain, rows=self.columns - self.start, columns=self.batch * self._filled_tokens)

    def _filled(self, x: View) -> View:
        """Any tokens can fill a panel, as their probabilities will be zero."""
        tokens = np.arange(self._filled_tokens) % self.tokens
        return x.reshaped(self.batch, self.tokens, self.inner).taken(1, tokens).reshaped(1, -1, self.inner)

    def _alone(self, x: View | Deferred, weight: View) -> tuple[Work, View | Sum]:
        side, left = self.work / "transposed", weight.reshaped(1, self.columns, self.inner)
        plan = products.choose_plan(side, side.name, self.format, self._turned)
        right = self._filled(x.view() if isinstance(x, Deferred) else x)
        return side, products.partial_products(side, plan, left, right, self._turned.columns)

    def _side_by_side(self, x: View | Deferred, weight: View) -> list[tuple[Work, View | Sum]]:
        """Both read the same packed tokens and the same weights, and are sent them in one phase."""
        work, format = self.work, astuple(self.format)
        plain = evolve(work / "plain", tiles=self.plain_tiles)
        plain_plan = products.choose_plan(plain, plain.name, self.format, self._plain)
        used = min(work.tiles - 1, round_up(math.prod(plain_plan.grid), 2))  # The rest start at a pair.
        plain = evolve(plain, tiles=used)
        turned = evolve(work / "transposed", tiles=work.tiles - used, first=used)
        turned_plan = products.choose_plan(turned, turned.name, self.format, self._turned)
        left, right, partials = plain_plan.layouts(self._plain)
        turned_left, turned_right, turned_partials = turned_plan.layouts(self._turned)
        x = x.view(wish_of(work, left, format[0])) if isinstance(x, Deferred) else x
        x = prepared(Operand(work / "left", x.reshaped(-1, self.inner), left, *format))[0].view
        weight = self._at_home(weight, right, is_paired(right) or is_paired(turned_left))
        operands = send(
            Operand(plain / "left", x, left, *format),
            Operand(plain / "right", weight.sliced(0, 0, self.start), right, *format),
            Operand(turned / "left", weight.sliced(0, self.start, self.columns), turned_left, *format),
            Operand(turned / "right", self._filled(x), turned_right, *format),
        )
        return [
            (plain, products.call_gemm(plain, plain_plan, operands[:2], partials)),
            (turned, products.call_gemm(turned, turned_plan, operands[2:], turned_partials)),
        ]

    def _at_home(self, weight: View, plain: Layout, paired: bool) -> View:
        """It rests whole, as for any other plan, in blocks like those of the other columns."""
        size = round_up(self.columns, 16) - self.start
        rest = cut(size, ceil_div(size, widest(plain.rows)), 16)[1:]
        blocks = Layout((*plain.rows, *(self.start + edge for edge in rest)), plain.columns)
        home = self.work.draft.home(
            weight.whole or "", blocks, self.format.precision, self.format.scale, paired
        )
        return view_of(home, (self.columns, self.inner))

    def _added(self, work: Work, side: Work, product: View | Sum, bias: View | None, is_turned: bool) -> View:
        if bias is None:
            return product.alone.view() if isinstance(product, Sum) else product
        if side.first + side.tiles <= work.tiles:  # A recipe may have given the add a smaller domain.
            work = evolve(work, tiles=side.tiles, first=side.first)
        span, extent = ((self.start, self.columns), DOWN) if is_turned else ((0, self.start), ROW)
        vector = fusion.Leaf(bias.reshaped(1, self.columns).sliced(1, *span), extent, bias)
        term = fusion.Term(
            work, "add", "add", _ADD, {"x": fusion.Leaf(product, MATRIX, product), "y": vector}
        )
        problem = self._turned if is_turned else self._plain
        return fusion.deferred(term, (problem.rows, problem.columns)).view(_tall(work, problem))


def _tall(work: Work, problem: Problem) -> Wish:
    """The grids from which attention can have its operands sent to pairs of tiles.

    Taller shards leave each head to fewer senders, and so count for more.
    """
    across = useful_parts(ceil_div(problem.columns, work.draft.grain), work.tiles).tolist()
    most = problem.rows * 2 // (3 * PAIRABLE_ROWS)
    grids = [(max(1, min(most, work.tiles // each) // 2 * 2), each) for each in across]
    return {grid: _FOR_EACH_ROW * ceil_div(problem.rows, grid[0]) for grid in grids}
