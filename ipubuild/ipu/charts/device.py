"""What the report says of a package: its cycles, and the memory of every tile."""

from pathlib import Path
from typing import Any

import numpy as np
from attrs import asdict, filters

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import chip
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.package import costs
from ipubuild.ipu.package.program import Port
from ipubuild.ipu.package.read import read
from ipubuild.ipu.package.summary import summary


def describe(file: Path) -> dict[str, Any] | None:
    """Returns None if the file is no package. `memory` is for the page's script."""
    try:
        package = read(file)
    except BuildError:
        return None
    program, facts = package.program, summary(package)
    everywhere = {
        "role": "reserved",
        "first": 0,
        "last": len(program.steps) - 1,
        "tiles": [[0, program.tiles]],
    }
    used = {
        "code": f"{facts['code_bytes']:,} B used",
        "tables": f"at most {facts['peak_table_and_call_bytes']:,} B used on a tile",
    }
    buffers = [
        {"name": name, "address": addresses.start, "size": len(addresses), "note": used.get(name)}
        | everywhere
        for name, addresses in costs.reserved(program).items()
    ]
    for symbol in program.symbols:
        place = asdict(symbol, filter=filters.exclude("tile"))
        buffers.append(place | {"tiles": _runs(symbol.tile)})
    memory = {
        "base": chip.BASE,
        "capacity": chip.TILE_BYTES,
        "peaks": costs.memory(program).max(axis=0).tolist(),
        "steps": [step.name if isinstance(step, Port) else step.site for step in program.steps],
        "blocks": [
            {"name": block.name, "count": block.count, "steps": len(block.steps)} for block in program.blocks
        ],
        "buffers": buffers,
    }
    milliseconds = 1000 * facts["modelled_cycles"] / chip.CLOCK_HZ
    totals = {"milliseconds": milliseconds, "reserved": sum(facts["reserved_bytes"].values())}
    return facts | totals | {"memory": memory}


def _runs(tiles: Ints) -> list[list[int]]:
    """Consecutive tiles as [start, stop)."""
    ordered = np.unique(tiles)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    return [[int(run[0]), int(run[-1]) + 1] for run in runs]
