"""The error for a program that does not fit the chip."""

from typing import Literal

from attrs import asdict, field, frozen

from ipubuild.core.errors import Infeasible
from ipubuild.ipu.chip import chip

# The most that a tile can give to tensors: code and tables take an element each at the least.
TENSOR_BYTES = chip.LOAD_LIMIT - chip.DATA_START - 2 * chip.ELEMENT
USUAL_ROOM = TENSOR_BYTES - 5 * chip.ELEMENT  # With a guess at the code and tables, before there are any.
Cause = Literal["weights", "values", "tables"]


@frozen
class Shortage:
    """`shares` has the bytes of each thing that is on the tile, or with no `tile`, on all of them."""

    cause: Cause
    operation: str
    tile: int | None
    needed: int
    available: int
    detail: str
    shares: dict[str, int] = field(factory=dict)

    def __str__(self) -> str:
        largest = sorted(self.shares, key=lambda name: -self.shares[name])[:3]
        held = ", ".join(
            f"{name.partition('~')[0]} ({self.shares[name]:,} B)" for name in largest if self.shares[name]
        )
        needs = f"tile {self.tile} needs {self.needed:,} B and has {self.available:,} B available"
        if self.tile is None:
            needs = f"it needs at least {self.needed:,} B, and its tiles have {self.available:,} B available"
        needs += ", but not in large enough pieces" * (self.needed <= self.available)
        lines = [f"{self.operation} does not fit: {needs}.", self.detail]
        return "\n".join([*lines, *([f"Largest there: {held}."] if held else [])])


class NoRoom(Infeasible):
    def __init__(self, shortage: Shortage, advice: str = "") -> None:
        super().__init__(f"{shortage}\n{advice}".rstrip())
        self.shortage, self.facts = shortage, asdict(shortage)
