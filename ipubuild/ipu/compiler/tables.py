"""The plan to try when a tile's tables of transfers and calls are too large."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.chip import Ints, total_by
from ipubuild.ipu.compiler.capacity import Shortage
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.compiler.low.footprint import phase_bytes
from ipubuild.ipu.compiler.low.ir import Calls, Exchange
from ipubuild.ipu.compiler.mid.ir import Mid
from ipubuild.ipu.compiler.plan.planner import Planned
from ipubuild.ipu.compiler.plan.recipe import Path, Recipe

# Each is a kind of entry and its value: packing in tall pieces, no packing, and staged copies.
_VARIANTS = (("packing", 256), ("packing", 0), ("copies", "Staged"))
Edit = dict[Path, Any]


def smaller(replan: Callable[[Recipe], Planned], first: Planned, shortage: Shortage) -> Recipe | None:
    """Adds choices to the recipe of `first`, for the few operators whose tables they shrink the most.

    It returns None if all of them together would clearly not be enough.
    """
    geometry = GeometryCache()
    before = _by_operator(first.mid, geometry)
    options: list[tuple[str, Edit, Ints]] = []
    for kind, value in _VARIANTS:
        edits = _edits(first, kind, value)
        with suppress(BuildError):
            everywhere = {path: value for edit in edits.values() for path in edit}
            after = _by_operator(replan(first.recipe.edited(everywhere)).mid, geometry)
            options += [(name, edit, before[name] - after[name]) for name, edit in edits.items()]
    load = np.sum([*before.values()], axis=0)
    allowed = int(load.max()) * shortage.available // shortage.needed
    aim = allowed * 7 // 8  # The sizes are estimates, so there is a margin on either side.
    chosen: Edit = {}
    while options and load.max() > aim:
        # Many tiles may be equally full, so an edit is judged by what it saves on all that are too full.
        excess = [np.maximum(0, load - saved - aim).sum() for _, _, saved in options]
        if min(excess) >= np.maximum(0, load - aim).sum():
            break
        name, edit, saved = options[int(np.argmin(excess))]
        chosen, load = chosen | edit, load - saved
        options = [each for each in options if each[0] != name]
    return replan(first.recipe.edited(chosen)).recipe if chosen and load.max() <= allowed * 9 // 8 else None


def _edits(planned: Planned, kind: str, value: Any) -> dict[str, Edit]:
    """For each operator, the entries that give all its sites this value, unless the recipe has chosen."""
    edits: dict[str, Edit] = defaultdict(dict)
    for path, made in planned.decisions.items():
        if path[0] == kind and made.value in (None, "Automatic"):
            edits[made.operation][path] = value
    return edits


def _by_operator(mid: Mid, geometry: GeometryCache) -> dict[str, Ints]:
    """The most that each operator adds to the tables of each tile."""
    found: dict[str, Ints] = defaultdict(lambda: np.zeros(mid.tiles, np.int64))
    for step in expand(mid, geometry).low.steps:
        if isinstance(step, Calls):
            found[step.site.rpartition(":")[0]] += total_by(step.tile, step.kernel.call_bytes, mid.tiles)
        elif isinstance(step, Exchange):
            for copy in step.copies:
                found[copy.site.rpartition(":")[0]] += phase_bytes(
                    Exchange((copy,)), mid.tiles, continuing=False
                )
    return found
