"""What a package holds. Tables are columns of equal length. Addresses are the chip's."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from attrs import field, frozen

from ipubuild.ipu.chip.calls import Kernel
from ipubuild.ipu.chip.chip import WORD, Ints
from ipubuild.ipu.chip.exchange import duration
from ipubuild.ipu.chip.formats import matrix_bytes
from ipubuild.ipu.package.file import VERSION
from ipubuild.ipu.package.host import Host
from ipubuild.ipu.package.operations import Operation

LASTING = ("parameter", "state")  # The roles of the buffers that outlive a run.


@frozen
class Calls:
    """A row for each call. In a loop, operand i moves on by `strides[i]` bytes each iteration."""

    site: str
    kernel: Kernel
    strides: tuple[int, ...]
    tile: Ints
    addresses: Ints
    arguments: Ints


@frozen
class Transfers:
    """A row for each send, which all the tiles in row `audience` of `receivers` hear.

    Offsets count words from `source` and `destination`. A loop moves the source on by `stride` bytes.
    `paired` sends take 8 bytes a cycle, and the partner's lane as well. Columns may have only 16 bits.
    `site` is the copy that they carry out. Packages before version 3 do not say.
    """

    source: int
    destination: int
    stride: int
    receivers: Ints
    sender: Ints
    audience: Ints
    time: Ints
    source_offset: Ints
    destination_offset: Ints
    words: Ints
    paired: Ints
    site: str = ""

    @property
    def sources(self) -> Ints:
        return self.source + WORD * self.source_offset.astype(np.int32)

    @property
    def destinations(self) -> Ints:
        return self.destination + WORD * self.destination_offset.astype(np.int32)

    @property
    def sizes(self) -> Ints:
        return WORD * self.words.astype(np.int32)

    @property
    def ends(self) -> Ints:
        """When each send frees its lanes."""
        return self.time.astype(np.int32) + duration(self.words, self.paired)


@frozen
class Phase:
    """A barrier, then transfers at fixed times after it."""

    site: str
    transfers: tuple[Transfers, ...]


@frozen
class Port:
    """The host writes or reads an array, as a matrix that is `width` wide. A row for each shard.

    In a loop, `arrays` may name another array for each iteration. An output skips those that have no name.
    """

    name: str
    direction: Literal["input", "output"]
    shape: tuple[int, ...]
    tile: Ints
    address: Ints
    row: Ints
    rows: Ints
    column: Ints
    columns: Ints
    precision: Literal["fp16", "fp32"] = "fp16"
    arrays: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """Those of all the arrays that pass it."""
        return [*filter(None, self.arrays)] if self.arrays else [self.name]

    def array(self, iteration: int) -> str:
        return self.arrays[iteration] if self.arrays else self.name

    @property
    def width(self) -> int:
        return int((self.column + self.columns.astype("int64")).max())


Step = Calls | Phase | Port


@frozen
class Block:
    name: str
    count: int
    steps: tuple[Step, ...]


@frozen
class Scatter:
    """Loads one array of weights. A row for each shard: `count` runs of `size` bytes, put end to end.

    The first run is `offset` bytes into the array, and each next one `stride` bytes further. For each
    iteration of a loop, `arrays` has a blob and where the array starts in it, and addresses gain `step`.
    """

    name: str
    arrays: tuple[tuple[str, int], ...]
    step: int
    stride: int
    tile: Ints
    address: Ints
    offset: Ints
    size: Ints
    count: Ints

    @property
    def extent(self) -> int:
        """The bytes of the array."""
        return int((self.offset + (self.count.astype(np.int64) - 1) * self.stride + self.size).max())

    def shards(self, blobs: Mapping[str, Ints], iteration: int) -> Iterator[tuple[int, int, Ints]]:
        """Each shard's tile, its address, and a view of its runs."""
        name, start = self.arrays[iteration]
        blob, moved = blobs[name], iteration * self.step
        table = np.transpose([self.tile, self.address, self.offset, self.size, self.count]).tolist()
        for tile, address, offset, size, count in table:
            runs = np.ndarray((count, size), "u1", blob, start + offset, (self.stride, 1))
            yield tile, address + moved, runs


@frozen
class Symbol:
    """A buffer. Unless it is state, only people and tools need to know of it.

    It lives from step `first` to step `last`, counted through all blocks.
    """

    name: str
    role: str
    address: int
    size: int
    first: int
    last: int
    tile: Ints


@frozen
class Room:
    """The bytes that a program leaves for its code, and that each of its weight blobs must have."""

    code: int
    weights: dict[str, int]


@frozen
class Program:
    """Every tile has the code at `code_address`, and its own tables in [`table_address`, `table_end`)."""

    tiles: int
    code_address: int
    table_address: int
    table_end: int
    blocks: tuple[Block, ...]
    weights: tuple[Scatter, ...]
    symbols: tuple[Symbol, ...]
    host: Host

    @property
    def steps(self) -> list[Step]:
        return [step for block in self.blocks for step in block.steps]

    @property
    def state(self) -> list[Symbol]:
        """The buffers that each run leaves for the next. They are zero before the first."""
        return [symbol for symbol in self.symbols if symbol.role == "state"]

    def room(self) -> Room:
        tables = {
            each.table: matrix_bytes(each.rows, each.columns, each.precision) for each in self.host.lookups
        }
        return Room(self.table_address - self.code_address, tables | self.loaded())

    def loaded(self) -> dict[str, int]:
        """The size of each blob that goes to the tiles."""
        sizes: dict[str, int] = {}
        for scatter in self.weights:
            extent = scatter.extent
            for name, start in scatter.arrays:
                sizes[name] = max(sizes.get(name, 0), start + extent)
        return dict(sorted(sizes.items()))

    @property
    def results(self) -> dict[str, tuple[int, ...]]:
        """The shape of each array that the host reads from the device."""
        ports = (step for step in self.steps if isinstance(step, Port))
        return {name: port.shape for port in ports if port.direction == "output" for name in port.names}

    @property
    def outputs(self) -> dict[str, tuple[int, ...]]:
        """The shape of each array that a run gives."""
        return self.host.ending.shapes(self.results)


@frozen
class Package:
    """`preparation` says how an image or a text becomes the input. `kernels` has a digest of each.

    `generated` has the `values` of each generated kernel's Source.
    """

    program: Program
    code: bytes
    weights: dict[str, Ints]
    preparation: dict[str, Any]
    kernels: dict[str, str] = field(factory=dict)
    operations: tuple[Operation, ...] = ()
    generated: dict[str, tuple[str, ...]] = field(factory=dict)
    version: int = VERSION
