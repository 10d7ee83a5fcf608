"""Checks a scheduled program: its symbols against each other, and its tables against the chip."""

import numpy as np

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.ipu.chip import chip
from ipubuild.ipu.compiler.capacity import NoRoom, Shortage
from ipubuild.ipu.package.check import check
from ipubuild.ipu.package.costs import table_usage
from ipubuild.ipu.package.form import check_form
from ipubuild.ipu.package.program import Phase, Program


def verify(program: Program) -> None:
    symbols = program.symbols
    start, stop, first, last = np.array([(s.address, s.address + s.size, s.first, s.last) for s in symbols]).T
    meet = (start[:, None] < stop) & (first[:, None] <= last)
    for a, b in np.argwhere(np.triu(meet & meet.T, 1)):
        if len(shared := np.intersect1d(symbols[a].tile, symbols[b].tile, assume_unique=True)):
            raise BuildError(f"{symbols[a].name} and {symbols[b].name} overlap on tile {shared[0]}")
    try:
        with prefixed("The package would not open"):
            check_form(program)
        check(program)
    except BuildError:
        _room_for_tables(program)
        raise


def _room_for_tables(program: Program) -> None:
    """Tables that are too large are a shortage, which a leaner plan may mend."""
    phases = [step for step in program.steps if isinstance(step, Phase)]
    tables = np.array([table_usage(phase, program.tiles)[0] for phase in phases]).reshape(-1, program.tiles)
    tile = int(tables.sum(axis=0).argmax())
    if (needed := int(tables[:, tile].sum())) > chip.TABLE_BYTES:
        shares = {phase.site: int(size) for phase, size in zip(phases, tables[:, tile], strict=True)}
        operation = max(shares, key=shares.__getitem__).rpartition(":")[0]
        detail = "That is its exchange tables."
        raise NoRoom(Shortage("tables", operation, tile, needed, chip.TABLE_BYTES, detail, shares)) from None
