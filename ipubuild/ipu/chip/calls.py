"""How a tile kernel is described. A package carries the description of each kernel that it calls."""

from collections.abc import Iterable, Mapping
from typing import Literal

from attrs import evolve, field, frozen

from ipubuild.ipu.chip.chip import WORD

KERNEL_MEMORY = 16 << 20  # What the WebAssembly kernels get for their stack and constants, below the tiles.
MATRIX, ROW, COLUMN = "fp16(rows, columns)", "fp16(1, columns)", "fp16(rows, 1)"  # The usual extents.
ELEMENT = "fp16(1, 1)"
PARTIALS = f"count * {MATRIX}"
# In these two, {} is the operand's name.
TILED = "fp16({}_rows, columns)"  # A row that is repeated for all the rows of the tallest shard.
DOWN = "fp16(1, {}_columns)"  # A row that has an element for each row of the whole matrix.
LOADS = {MATRIX: "MATRIX", ROW: "ROW", COLUMN: "COLUMN", ELEMENT: "ELEMENT"}  # The macros of elementwise.c.
LOADS |= {PARTIALS: "PARTIALS", TILED: "TILED", DOWN: "DOWN"}
SIZES = {"rows": "size", "columns": "size"}
_SLOTS = 4  # A call has room for at least this many operands, and as many arguments.

Pairs = tuple[tuple[str, str], ...]
ArgumentType = Literal["size", "scale", "integer", "float"]


def _pairs(entries: Mapping[str, str] | Iterable[tuple[str, str]]) -> Pairs:
    return tuple(dict(entries).items())


@frozen
class Source:
    """A file in kernels/, and the macros that it is compiled with.

    A generated kernel has `values`: the C expressions of value0, value1 and so on. The last is its result.
    """

    file: str
    macros: Pairs = field(default=(), converter=_pairs)
    values: tuple[str, ...] = ()


@frozen
class Kernel:
    """One specialisation of a `kind` of kernel.

    `reads` and `writes` name its operands, each with a formula for the bytes that it spans. `arguments` names
    its arguments, each with an ArgumentType. `cycles` is a formula too: see formulas.py.

    With `whole_rows`, a shard must hold its rows whole, unless the kernel `uses_statistics` of rows.h, which
    can be gathered from the parts of a row. Unless it `keeps_padding` zero, its first result's padding is
    cleared after each call.
    """

    name: str
    reads: Pairs = field(converter=_pairs)
    writes: Pairs = field(converter=_pairs)
    arguments: Pairs = field(converter=_pairs)
    cycles: str
    kind: str = ""
    whole_rows: bool = False
    uses_statistics: bool = False
    keeps_padding: bool = False
    source: Source | None = None

    @property
    def operands(self) -> list[str]:
        return [name for name, _ in (*self.reads, *self.writes)]

    @property
    def slots(self) -> tuple[int, int]:
        """The words that a call has for addresses, and for arguments."""
        return max(_SLOTS, len(self.operands)), max(_SLOTS, len(self.arguments))

    @property
    def call_bytes(self) -> int:
        """What a call takes of a tile's program, with one word for the kernel."""
        return WORD * (1 + sum(self.slots))

    def without_source(self) -> "Kernel":
        return evolve(self, source=None)
