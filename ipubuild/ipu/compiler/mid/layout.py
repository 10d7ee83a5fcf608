"""How a matrix is cut into shards, and which tiles hold them."""

import math
import operator
from functools import cached_property
from itertools import pairwise

import numpy as np
from attrs import evolve, frozen

from ipubuild.ipu.chip.chip import Ints, ceil_div
from ipubuild.ipu.chip.formats import Precision, matrix_bytes
from ipubuild.ipu.compiler.remembering import remembered

Cuts = tuple[int, ...]  # The edges of the parts of an axis, from 0 to its size.


@remembered
def cut(size: int, parts: int, grain: int = 1) -> Cuts:
    """At most `parts` even parts, none empty, that start at multiples of `grain`."""
    units = ceil_div(size, grain)
    parts = min(parts, units)
    return tuple(np.minimum(size, np.arange(parts + 1) * units // parts * grain).tolist())


@remembered
def refine(cuts: Cuts, parts: int, grain: int = 1) -> Cuts:
    """Cuts each part again."""
    inner = {size: cut(size, parts, grain)[1:] for size in {stop - start for start, stop in pairwise(cuts)}}
    return (0, *(start + edge for start, stop in pairwise(cuts) for edge in inner[stop - start]))


def widest(cuts: Cuts) -> int:
    width: int = max(map(operator.sub, cuts[1:], cuts))
    return width


@frozen
class Shards:
    """A row for each owner. `row` counts through all groups."""

    row: Ints
    rows: Ints
    column: Ints
    columns: Ints


@frozen(cache_hash=True)
class Layout:
    """`groups` equal matrices, one below another, each cut by `rows` and `columns`.

    Every shard is in panel order, with zeros to the end of its last panel, and has `replicas` owners.
    `stack` consecutive groups share their owners and lie one after another. Owners are numbered along the
    axes in `order`, slowest first: (g)roup, (r)ow, (c)olumn, replica (x).
    """

    rows: Cuts
    columns: Cuts
    groups: int = 1
    replicas: int = 1
    stack: int = 1
    order: str = "grcx"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.groups, self.rows[-1], self.columns[-1]

    @cached_property
    def counts(self) -> dict[str, int]:
        groups = self.groups // self.stack
        return {"g": groups, "r": len(self.rows) - 1, "c": len(self.columns) - 1, "x": self.replicas}

    @cached_property
    def owners(self) -> int:
        return math.prod(self.counts.values())

    @property
    def grid(self) -> tuple[int, int]:
        return self.counts["r"], self.counts["c"]

    @remembered
    def canonical(self) -> "Layout":
        """An axis of one part has no place in the order of owners."""
        order = "".join(axis for axis in self.order if self.counts[axis] > 1)
        return self if order == self.order else evolve(self, order=order)

    def stride(self, axis: str) -> int:
        return math.prod(self.counts[later] for later in self.order.partition(axis)[2])

    @cached_property
    def shards(self) -> Shards:
        owners = np.arange(self.owners)
        group, row, column = (owners // self.stride(axis) % self.counts[axis] for axis in "grc")
        rows, columns = np.array(self.rows), np.array(self.columns)
        first = group * self.stack * self.rows[-1] + rows[row]
        return Shards(first, np.diff(rows)[row], columns[column], np.diff(columns)[column])

    @remembered
    def first_replicas(self) -> Ints:
        """For each owner, the first that holds the same shard."""
        owners, stride = np.arange(self.owners), self.stride("x")
        return owners - owners // stride % self.replicas * stride

    @remembered
    def shard_bytes(self, precision: Precision) -> Ints:
        shards = self.shards
        return self.stack * matrix_bytes(shards.rows, shards.columns, precision)

    @remembered
    def most_bytes(self, precision: Precision) -> int:
        return int(self.shard_bytes(precision).max())

    def __str__(self) -> str:
        grid = " ".join(f"{axis}{self.counts[axis]}" for axis in self.order if self.counts[axis] > 1)
        stack = f"{self.stack}x" if self.stack > 1 else ""
        return f"{list(self.shape)} in {stack}{widest(self.rows)}x{widest(self.columns)} on ({grid or 'one'})"


@frozen
class OwnerMap:
    """Owner i is on tile `embedding[(i + rotation) % len(embedding)]`.

    No embedding means the whole device.
    """

    rotation: int = 0
    embedding: tuple[int, ...] | None = None

    def size(self, device: int) -> int:
        return device if self.embedding is None else len(self.embedding)

    @remembered
    def tiles(self, owners: int, device: int) -> Ints:
        places = (np.arange(owners) + self.rotation) % self.size(device)
        return places if self.embedding is None else np.array(self.embedding)[places]

    def rotated(self, rotation: int, device: int) -> "OwnerMap":
        return OwnerMap((self.rotation + rotation) % self.size(device), self.embedding)

    def normalised(self, device: int) -> "OwnerMap":
        """A full identity embedding is none. A shorter one stays, since it wraps earlier."""
        return OwnerMap(self.rotation) if self.embedding == tuple(range(device)) else self

    def fault(self, owners: int, device: int) -> str | None:
        tiles = range(device) if self.embedding is None else self.embedding
        if self.embedding is not None and not 0 < len(tiles) == len({*tiles} & {*range(device)}):
            return f"its tiles must be distinct and below {device}"
        if not 0 <= self.rotation < len(tiles):
            return f"its rotation must be below {len(tiles)}"
        return f"it has {len(tiles)} tiles for {owners} owners" if owners > len(tiles) else None

    def __str__(self) -> str:
        domain = "" if self.embedding is None else f" of {len(self.embedding)} from tile {self.embedding[0]}"
        return f"+{self.rotation}{domain}"
