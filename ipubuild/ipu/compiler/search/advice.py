"""What would help a rule whose model does not fit. Where it can, it plans each remedy before it names it."""

from contextlib import suppress
from functools import cache, partial

from attrs import evolve

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import chip
from ipubuild.ipu.compiler.capacity import USUAL_ROOM, Shortage
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.inputs import scaled
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.plan.planner import plan
from ipubuild.ipu.compiler.plan.recipe import Machine, Recipe

_LEAN = Recipe(((("budget",), 32 * 1024),))


def advice(shortage: Shortage, graph: ir.Graph, machine: Machine, batch: int, recipe_file: str | None) -> str:
    """`recipe_file` is None if the recipe makes no choice."""
    if shortage.cause == "tables":
        remedies = {
            "more tiles": machine.tiles < chip.TILES,
            "a Repeat for layers that are alike": not graph.loops(),
            f"fewer choices in {recipe_file}": recipe_file is not None,
        }
    else:
        larger, narrower = evolve(machine, tiles=chip.TILES), evolve(machine, precision="fp8")
        peak = cache(partial(_peak, graph))
        search = f"the search task, which can undo choices in {recipe_file}"
        remedies = {
            "more tiles": larger != machine and peak(larger) <= USUAL_ROOM,
            'precision = "fp8"': narrower != machine and peak(narrower) <= min(USUAL_ROOM, peak(machine) - 1),
            search: recipe_file is not None and peak(machine) <= USUAL_ROOM,
        }
        if not any(remedies.values()) and machine not in (larger, narrower):
            remedies['more tiles with precision = "fp8"'] = peak(Machine("fp8", chip.TILES)) <= USUAL_ROOM
    remedies["a smaller batch"] = batch > 1 and shortage.cause != "weights"
    *others, last = [remedy for remedy, helps in remedies.items() if helps] or [""]
    if not last:
        return "No setting of the rule would help: the model is too large for one chip."
    return f"Try {' or '.join(filter(None, [', '.join(others), last]))}."


def _peak(graph: ir.Graph, machine: Machine) -> int:
    """The least of a plain and a lean plan, with no recipe and any scales."""
    peaks = [chip.TILE_BYTES]
    for recipe in Recipe(), _LEAN:
        with suppress(BuildError):
            peaks.append(int(memory(plan(graph, machine, dict.fromkeys(scaled(graph), 0), recipe).mid).max()))
    return min(peaks)
