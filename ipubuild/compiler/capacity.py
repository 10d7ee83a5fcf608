"""The error for a program that does not fit the chip."""

from ipubuild.errors import Infeasible
from ipubuild.target import chip

# The most that a tile can give to tensors: code and tables take an element each at the least.
TENSOR_BYTES = chip.LOAD_LIMIT - chip.DATA_START - 2 * chip.ELEMENT
_REMEDY = (
    'Try more tiles, a smaller batch or precision = "fp8". If it is close, give the largest products another '
    'grid or "passes": 2 in a recipe.'
)


class NoRoom(Infeasible):
    def __init__(
        self, operation: str, tile: int, needed: int, available: int, detail: str, shares: dict[str, int]
    ) -> None:
        largest = sorted(shares, key=lambda name: -shares[name])[:3]
        held = ", ".join(f"{name} ({shares[name]:,} B)" for name in largest if shares[name])
        lines = [
            f"{operation} does not fit: tile {tile} needs {needed:,} B and has {available:,} B available.",
            detail,
            *([f"Largest there: {held}."] if held else []),
            _REMEDY,
        ]
        super().__init__("\n".join(lines))
