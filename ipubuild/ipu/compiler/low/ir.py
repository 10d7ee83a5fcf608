"""Low programs. Operands are offsets into buffers, which placement will give addresses."""

from attrs import field, frozen

from ipubuild.ipu.chip.calls import Kernel
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.package.host import Host
from ipubuild.ipu.package.program import Port, Scatter


@frozen
class Buffer:
    """Storage at one address on all of `tiles`, of `sizes` bytes on each.

    Its role is that of its mid value. Outputs, like inputs, stay out of the host aperture.
    """

    operation: str
    role: str
    tiles: Ints
    sizes: Ints
    alignment: int = 8

    @property
    def size(self) -> int:
        return int(self.sizes.max())


@frozen
class Calls:
    """A row for each call, in the order in which a tile makes them.

    `offsets` has a column for each buffer. A Repeat advances them by `strides`.
    """

    site: str
    kernel: Kernel
    buffers: tuple[str, ...]
    tile: Ints
    offsets: Ints
    arguments: Ints
    strides: tuple[int, ...]


@frozen
class Transfers:
    """A row for each transfer, which goes to all the tiles in row `audience` of `receivers`.

    A Repeat advances the source by `stride`.
    """

    site: str
    source: str
    destination: str
    receivers: Ints
    sender: Ints
    audience: Ints
    source_offset: Ints
    destination_offset: Ints
    words: Ints
    stride: int = 0


@frozen
class Exchange:
    """Transfers that share one barrier."""

    copies: tuple[Transfers, ...]

    @property
    def site(self) -> str:
        return self.copies[0].site

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(name for copy in self.copies for name in (copy.source, copy.destination))


@frozen
class Access:
    """The host writes or reads one buffer. The port's addresses are offsets."""

    site: str
    buffers: tuple[str]
    port: Port


Step = Calls | Exchange | Access


@frozen
class Block:
    name: str
    count: int
    steps: tuple[Step, ...]


@frozen
class Load:
    """One parameter's way into `buffer`. The table's addresses are offsets."""

    buffer: str
    scatter: Scatter


@frozen
class Low:
    """`table_bytes` bounds any tile's tables."""

    tiles: int
    buffers: dict[str, Buffer]
    blocks: tuple[Block, ...]
    weights: tuple[Load, ...]
    table_bytes: int
    host: Host = field(factory=Host)

    @property
    def steps(self) -> list[Step]:
        return [step for block in self.blocks for step in block.steps]
