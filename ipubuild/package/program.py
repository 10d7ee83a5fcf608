"""What a package holds. Tables are columns of equal length. Addresses are the chip's."""

from typing import Any, Literal

from attrs import field, frozen

from ipubuild.package.file import VERSION
from ipubuild.package.host import Host
from ipubuild.target.calls import Kernel
from ipubuild.target.chip import Ints
from ipubuild.target.formats import matrix_bytes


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
class Sends:
    """Sorted by tile, then time. `paired` sends take 8 bytes a cycle, and the partner's lane as well."""

    tile: Ints
    time: Ints
    address: Ints
    words: Ints
    stride: Ints
    paired: Ints


@frozen
class Receives:
    """Sorted by tile, then time. Each listens to what `source` starts to send at `time`."""

    tile: Ints
    time: Ints
    address: Ints
    words: Ints
    source: Ints


@frozen
class Phase:
    """A barrier, then transfers at fixed times after it."""

    site: str
    sends: Sends
    receives: Receives


@frozen
class Port:
    """The host writes or reads an FP16 array, as a matrix that is `width` wide. A row for each shard."""

    name: str
    direction: Literal["input", "output"]
    shape: tuple[int, ...]
    tile: Ints
    address: Ints
    row: Ints
    rows: Ints
    column: Ints
    columns: Ints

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
    """Where the consecutive pieces of one weight blob are loaded."""

    tile: Ints
    address: Ints
    size: Ints


@frozen
class Symbol:
    """A buffer, for people and tools.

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
    weights: dict[str, Scatter]
    symbols: tuple[Symbol, ...]
    host: Host

    @property
    def steps(self) -> list[Step]:
        return [step for block in self.blocks for step in block.steps]

    def room(self) -> Room:
        tables = {each.table: matrix_bytes(each.rows, each.columns, "fp16") for each in self.host.lookups}
        loaded = {name: int(scatter.size.sum()) for name, scatter in self.weights.items()}
        return Room(self.table_address - self.code_address, tables | loaded)

    @property
    def outputs(self) -> list[Port]:
        return [step for step in self.steps if isinstance(step, Port) and step.direction == "output"]


@frozen
class Package:
    """`preparation` says how an image or a text becomes the input. `kernels` has a digest of each."""

    program: Program
    code: bytes
    weights: dict[str, Ints]
    preparation: dict[str, Any]
    kernels: dict[str, str] = field(factory=dict)
    version: int = VERSION
