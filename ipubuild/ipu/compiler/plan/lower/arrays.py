"""The arrays that operators lower onto.

The device's rows may lie along any axis of an array, so a transpose is put off until a kernel needs it, and
two in a row cancel. On weights every method folds.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from attrs import evolve, field, frozen
from numpy.typing import ArrayLike

from ipubuild.ipu.chip.formats import Precision
from ipubuild.ipu.compiler.graph.ir import Shape
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred, Wish
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.fusion import Leaf, Term
from ipubuild.ipu.compiler.plan.lower.statics import Static
from ipubuild.ipu.compiler.plan.lower.transposition import transpose
from ipubuild.ipu.compiler.plan.lower.views import View

_MOST_RUNS = 8  # To take more runs than this from each row, it is cheaper to transpose first.


@frozen(eq=False)
class Stored:
    """`view` has the array's axes in order, except that `row_axis` is last.

    `turned` keeps it with its rows along other axes, by that axis and by the loop that made the copy.
    """

    view: View
    row_axis: int
    static: Static | None = None
    turned: dict[tuple[int, str], "Stored"] = field(factory=dict)

    @property
    def shape(self) -> Shape:
        *others, width = self.view.shape
        return (*others[: self.row_axis], width, *others[self.row_axis :])


@frozen(eq=False)
class Pending:
    """A result whose steps wait for its first reader. If it has a `term`, that reader may fuse with it."""

    shape: Shape
    row_axis: int
    deferred: Deferred
    term: Term | Leaf | None = None

    @cached_property
    def stored(self) -> Stored:
        return Stored(self.deferred.view().reshaped(*moved_last(self.shape, self.row_axis)), self.row_axis)


class Reader(Protocol):
    """The operator that an Operand was given to, and that pays for moving it."""

    @property
    def work(self) -> Work: ...
    def part(self) -> Work: ...
    def folded(self, op: str, operands: Sequence["Operand"], **attributes: Any) -> "Operand | None": ...
    def repeated(self, x: "Operand", shape: Shape) -> "Operand": ...


@frozen(eq=False)
class Operand:
    """See ops/_lowering.py for what its methods mean."""

    held: Stored | Pending
    reader: Reader

    @property
    def shape(self) -> Shape:
        return self.held.shape

    @property
    def row_axis(self) -> int:
        return self.held.row_axis

    @property
    def static(self) -> Static | None:
        return self.held.static if isinstance(self.held, Stored) else None

    @property
    def is_weight(self) -> bool:
        return self.static is not None

    @property
    def precision(self) -> Precision:
        if isinstance(self.held, Pending):
            return self.held.deferred.precision
        return self.reader.work.draft.precision_of(self.held.view)

    def stored(self, wish: Wish | None = None) -> Stored:
        if isinstance(self.held, Stored):
            return self.held
        self.held.deferred.view(wish)
        return self.held.stored

    def matrix(self) -> View | Deferred:
        """As `view`, but left unwritten if it can be."""
        held = self.held
        if isinstance(held, Pending) and not held.deferred.written and held.row_axis == len(held.shape) - 1:
            return held.deferred
        return self.view()

    def view(self) -> View:
        """With its axes in order."""
        return self.in_rows_along(-1).stored().view

    def in_rows_along(self, axis: int) -> "Operand":
        axis %= len(self.shape)
        if axis == self.row_axis:
            return self
        stored, key = self.stored(), (axis, self.reader.work.draft.loop)
        if (found := stored.turned.get((axis, "")) or stored.turned.get(key)) is None:
            found = stored.turned[key] = Stored(self._turned(axis), axis, stored.static)
        return evolve(self, held=found)

    def transposed(self, *axes: int) -> "Operand":
        order = [axis % len(axes) for axis in axes]
        if order == sorted(order):
            return self
        if folded := self.reader.folded("transpose", [self], axes=order):
            return folded
        before = moved_last(range(len(order)), self.row_axis)
        kept = [axis for axis in order if axis != self.row_axis and self.shape[axis] > 1]
        if isinstance(self.held, Pending) and kept == sorted(kept):
            return self._renamed(tuple(self.shape[axis] for axis in order), order.index(self.row_axis))
        view = self.stored().view.permuted(*(before.index(axis) for axis in order if axis != self.row_axis))
        return self._holding(view, order.index(self.row_axis))

    def reshaped(self, *shape: int) -> "Operand":
        if shape == self.shape:
            return self
        if folded := self.reader.folded("reshape", [self], to=list(shape)):
            return folded
        source, axis = self, _same_axis(self.shape, self.row_axis, shape)
        if axis is None:
            source, axis = self.in_rows_along(_innermost(self.shape)), _innermost(shape)
        elif isinstance(self.held, Pending):
            return self._renamed(shape, axis)
        return self._holding(source.stored().view.reshaped(*moved_last(shape, axis)), axis)

    def broadcast(self, *shape: int) -> "Operand":
        if shape == self.shape:
            return self
        x = self.reshaped(*(1,) * (len(shape) - len(self.shape)), *self.shape)
        widens = x.shape[x.row_axis] < shape[x.row_axis]
        if widens and not self.is_integer():
            return self.reader.repeated(x, shape)
        return self._holding(x.stored().view.broadcast(moved_last(shape, x.row_axis)), x.row_axis)

    def taken(self, axis: int, indices: ArrayLike) -> "Operand":
        axis, index = axis % len(self.shape), np.asarray(indices, np.int64)
        if np.array_equal(index, np.arange(self.shape[axis])):
            return self
        if folded := self.reader.folded("take", [self], axis=axis, indices=index.tolist()):
            return folded
        x, others = self, [other for other in range(len(self.shape)) if other != axis]
        if axis == self.row_axis and np.count_nonzero(np.diff(index[index >= 0]) != 1) > _MOST_RUNS:
            longest = max(others, key=self.shape.__getitem__, default=axis)
            x = self.in_rows_along(longest if self.shape[longest] > _MOST_RUNS else axis)
        at = moved_last(range(len(x.shape)), x.row_axis).index(axis)
        return self._holding(x.stored().view.taken(at, index), x.row_axis)

    def _renamed(self, shape: Shape, row_axis: int) -> "Operand":
        """The same rows in the same order, as another array. Their steps can go on waiting."""
        assert isinstance(self.held, Pending)
        return evolve(self, held=evolve(self.held, shape=shape, row_axis=row_axis))

    def _holding(self, view: View, row_axis: int) -> "Operand":
        return Operand(Stored(view, row_axis), self.reader)

    def is_integer(self) -> bool:
        return all(map(self.reader.work.draft.is_integer, self.stored().view.sources))

    def _turned(self, axis: int) -> View:
        view, axes = self.stored().view, range(len(self.shape))
        if self.shape[axis] == self.shape[self.row_axis] == 1:
            return view.reshaped(*moved_last(self.shape, axis))
        if folded := self.reader.folded("transpose", [self], axes=list(moved_last(axes, axis))):
            return folded.stored().view
        order = tuple(map(moved_last(axes, self.row_axis).index, moved_last(axes, axis)))
        # The host reads indices through their views, so integers must stay views.
        return view.rearranged(order) if self.is_integer() else transpose(self.reader.part(), view, order)


def moved_last(items: Sequence[int], axis: int) -> Shape:
    return (*items[:axis], *items[axis + 1 :], items[axis])


def _innermost(shape: Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if size > 1), default=len(shape) - 1)


def _same_axis(before: Shape, axis: int, after: Shape) -> int | None:
    """Where a reshape puts an axis, if it leaves it whole."""
    size, outer = before[axis], math.prod(before[:axis])
    alike = [at for at, each in enumerate(after) if each == size]
    return max((at for at in alike if size == 1 or math.prod(after[:at]) == outer), default=None)
