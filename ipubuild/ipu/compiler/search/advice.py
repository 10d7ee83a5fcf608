"""What would help a rule whose plans do not fit. Where it can, it plans each remedy before it names it."""

from contextlib import suppress
from functools import cache, partial

from attrs import evolve

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import chip
from ipubuild.ipu.compiler import feasibility
from ipubuild.ipu.compiler.capacity import USUAL_ROOM, Shortage
from ipubuild.ipu.compiler.feasibility import Settings
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.inputs import scaled
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.plan.planner import plan
from ipubuild.ipu.compiler.plan.recipe import Machine, Recipe

_LEAN = Recipe(((("budget",), 32 * 1024),))


def advice(shortage: Shortage, graph: ir.Graph, settings: Settings, recipe_file: str | None) -> str:
    """`recipe_file` is None if the recipe makes no choice."""
    if shortage.cause == "tables":
        helps = {
            "more tiles": settings.tiles < chip.TILES,
            "a Repeat for layers that are alike": not (graph.loops() or graph.unrolled),
            f"fewer choices in {recipe_file}": recipe_file is not None,
            settings.smaller: bool(settings.smaller),
        }
        remedies = feasibility.sentence([remedy for remedy in helps if helps[remedy]], graph, settings)
        return f"{graph.unrolled}\n{remedies}".lstrip()
    peak = cache(partial(_peak, graph))
    present = Machine(settings.precision, settings.tiles)

    def fits(changed: Settings) -> bool:
        """A change gets no credit for what a plan with no recipe would save anyway."""
        after = peak(Machine(changed.precision, changed.tiles))
        return after <= USUAL_ROOM and (changed.tiles > settings.tiles or after < peak(present))

    smaller = settings.smaller if shortage.cause == "values" else ""
    found = feasibility.remedies(graph, evolve(settings, smaller=smaller), fits)
    if recipe_file is not None and peak(present) <= USUAL_ROOM:
        found.append(f"the search task, which can undo choices in {recipe_file}")
    return feasibility.sentence(found, graph, settings)


def _peak(graph: ir.Graph, machine: Machine) -> int:
    """The least of a plain and a lean plan, with no recipe and any scales."""
    peaks = [chip.TILE_BYTES]
    for recipe in Recipe(), _LEAN:
        with suppress(BuildError):
            peaks.append(int(memory(plan(graph, machine, dict.fromkeys(scaled(graph), 0), recipe).mid).max()))
    return min(peaks)
