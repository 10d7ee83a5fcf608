"""Slices, reshapes and the like move nothing. They fold into the windows of the copy that reads them."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from attrs import evolve, frozen

from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.compiler.graph.ir import Shape
from ipubuild.ipu.compiler.mid.ir import Windows
from ipubuild.ipu.compiler.remembering import remembered


@frozen(eq=False)
class View:
    """An array whose last axis is made of segments, each `width` elements of one row of a matrix.

    `table` has the shape [..., segments, 3], and gives each segment's source, row and column. The source -1
    is zeros.

    Views compare by identity. The same methods on the same `view_of` give the same one, in any plan.
    """

    sources: tuple[str, ...]
    table: Ints
    width: int

    @cached_property
    def shape(self) -> Shape:
        return (*self.table.shape[:-2], self.table.shape[-2] * self.width)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @remembered
    def narrowed(self, *sizes: int) -> "View":
        """The same array, in segments whose width divides all of `sizes`."""
        width = math.gcd(self.width, *sizes)
        if width == self.width:
            return self
        table = self.table.repeat(self.width // width, axis=-2)
        table[..., 2] += np.arange(table.shape[-2]) * width % self.width
        return View(self.sources, table, width)

    @remembered
    def reshaped(self, *shape: int) -> "View":
        fine = self.narrowed(shape[-1])
        return evolve(fine, table=fine.table.reshape(*shape[:-1], shape[-1] // fine.width, 3))

    @remembered
    def broadcast(self, shape: Shape) -> "View":
        return evolve(self, table=np.broadcast_to(self.table, (*shape[:-1], shape[-1] // self.width, 3)))

    @remembered
    def sliced(self, axis: int, start: int, stop: int) -> "View":
        if axis < len(self.shape) - 1:
            return evolve(self, table=self.table.take(range(start, stop), axis))
        fine = self.narrowed(start, stop)
        return evolve(fine, table=fine.table[..., start // fine.width : stop // fine.width, :])

    @remembered
    def taken(self, axis: int, indices: Ints) -> "View":
        """The index -1 gives zeros."""
        fine = self
        if axis == len(self.shape) - 1:
            continues = np.diff(indices) == (indices[1:] >= 0)
            starts = np.flatnonzero(~np.append(False, continues & ((indices[1:] < 0) == (indices[:-1] < 0))))
            fine = self.narrowed(len(indices), *starts.tolist(), *np.maximum(0, indices[starts]).tolist())
            indices = indices[:: fine.width] // fine.width
        table = fine.table.take(indices, axis)
        np.moveaxis(table, axis, 0)[indices < 0, ..., 0] = -1
        return evolve(fine, table=table)

    @remembered
    def taken_by_group(self, axis: int, indices: Ints) -> "View":
        """As `taken`, with a row of indices for each element of the first axis."""
        kinds, kind = np.unique(indices, axis=0, return_inverse=True)
        every = concatenated([self.taken(axis, each) for each in kinds], 0)
        return every.taken(0, kind.ravel() * len(indices) + np.arange(len(indices)))

    @remembered
    def rearranged(self, axes: Sequence[int]) -> "View":
        """Any order of the axes. It leaves segments of one element, which are slow to copy."""
        fine = self.narrowed(1)
        return evolve(fine, table=fine.table.transpose(*axes, len(axes)))

    @remembered
    def permuted(self, *axes: int) -> "View":
        """`axes` orders all but the last axis."""
        return evolve(self, table=self.table.transpose(*axes, len(axes), len(axes) + 1))

    @remembered
    def windows(self, groups: int, height: int) -> dict[str, Windows]:
        """The blocks that put this array, as `groups` matrices, at the tops of matrices of `height` rows."""
        if self.whole and (groups == 1 or groups * height == self.rows):
            return {self.whole: Windows.of((0, 0, 0, 0, self.rows, self.shape[-1]))}
        is_one = groups == 1 or groups * height == self.rows
        return self._blocks(1, self.rows) if is_one else self._blocks(groups, height)

    @remembered
    def _blocks(self, groups: int, height: int) -> dict[str, Windows]:
        table = self.table.reshape(self.rows, -1, 3)
        steps = np.diff(table, axis=1)
        joined = (steps[..., 0] == 0) & (steps[..., 1] == 0) & (steps[..., 2] == self.width)
        starts = np.flatnonzero(~np.pad(joined, ((0, 0), (1, 0))))
        source, source_row, source_column = table.reshape(-1, 3)[starts].T
        row, segment = np.divmod(starts, table.shape[1])
        row += row // (self.rows // groups) * (height - self.rows // groups)
        columns = np.diff(starts, append=table.size // 3) * self.width
        runs = np.stack([source, source_row, source_column, row, segment * self.width, columns])
        if not (runs := runs[:, source >= 0]).size:
            return {}
        runs = runs[:, np.lexsort(runs[[3, 4, 0]])]
        below = (np.diff(runs) == np.vstack([0, 1, 0, 1, 0, 0])).all(axis=0)
        tops = np.flatnonzero(~np.pad(below, (1, 0)))
        blocks = np.insert(runs[:, tops], 5, np.diff(tops, append=runs.shape[1]), axis=0).T
        found = {self.sources[index]: blocks[blocks[:, 0] == index, 1:] for index in np.unique(blocks[:, 0])}
        return {name: Windows.of(found[name]) for name in sorted(found)}

    @cached_property
    def repeats(self) -> int:
        """How many times in a row each of its rows comes, as after a broadcast."""
        table = self.table.reshape(self.rows, -1)
        return math.gcd(self.rows, *(np.flatnonzero(np.diff(table, axis=0).any(axis=1)) + 1).tolist())

    @cached_property
    def whole(self) -> str | None:
        """The source, if this is a block of it from its first row and column on."""
        table = self.table.reshape(self.rows, -1, 3)
        source, row, column = table.transpose(2, 0, 1)
        starts = np.arange(table.shape[1]) * self.width
        in_order = (np.arange(self.rows) == row.T).all() and (column == starts).all()
        return self.sources[source[0, 0]] if in_order and source.min() == source.max() >= 0 else None


@remembered
def view_of(name: str, shape: Shape) -> View:
    return View((name,), _in_order(math.prod(shape[:-1])).reshape(*shape[:-1], 1, 3), shape[-1])


@remembered
def _in_order(rows: int) -> Ints:
    table = np.zeros((3, rows), np.int32)  # Zeros that are never written take no memory.
    table[1] = np.arange(rows, dtype=np.int32)
    return table.T


@remembered
def concatenated(parts: Sequence[View], axis: int) -> View:
    sources = tuple(sorted({name for part in parts for name in part.sources}))
    fine = [part.narrowed(*(other.width for other in parts)) for part in parts]
    table = np.concatenate([part.table for part in fine], axis)
    renumbered = [np.array([*map(sources.index, part.sources), -1])[part.table[..., 0]] for part in fine]
    table[..., 0] = np.concatenate(renumbered, axis)
    return View(sources, table, fine[0].width)
