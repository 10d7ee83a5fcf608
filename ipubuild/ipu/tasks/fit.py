"""`fit:T`: a model's weights and largest activations beside the chip's memory, from the shapes alone."""

from collections.abc import Callable, Mapping
from typing import Any

from ipubuild.core.declare.stage import Stage
from ipubuild.core.tasks.context import Context
from ipubuild.ipu.compiler import feasibility
from ipubuild.ipu.compiler.capacity import TENSOR_BYTES
from ipubuild.ipu.compiler.feasibility import Settings
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.totals import Totals, totals

_SHOWN = 3


def run(context: Context, outline: Stage | Callable[[], Graph], settings: Mapping[str, Any]) -> None:
    """It fails if no plan could fit."""
    graph = context.engine.load(outline, Graph) if isinstance(outline, Stage) else outline()
    given = Settings(**settings)
    least, name = totals(graph, given.precision), context.target.name
    context.say(_table(least, given))
    feasibility.require_room(graph, given)
    if feasibility.is_roomy(least, given.tiles):
        context.say(
            f"{name} is likely to fit. Only build:{name} can tell, as it adds code, tables and copies."
        )
    else:
        advice = feasibility.sentence(feasibility.remedies(graph, given), graph, given)
        context.say(f"{name} may not fit, as copies and partial sums multiply its activations.\n{advice}")


def _table(least: Totals, given: Settings) -> str:
    """Activations may borrow memory that weights may not, so the two totals have different limits."""

    def beside(size: int, on_a_tile: int) -> str:
        return f"{size / (room := given.tiles * on_a_tile):.0%} of {room:,} B"

    total = least.weight_bytes + least.activation_bytes
    rows = [
        (least.weight_bytes, f"weights: {beside(least.weight_bytes, TENSOR_BYTES)}"),
        *_largest(least.weights),
        (least.activation_bytes, "activations that must exist together"),
        *_largest(least.activations),
        (total, f"in all: {beside(total, feasibility.ROOM)}"),
    ]
    if least.tables:
        rows.append((sum(least.tables.values()), "embedding tables, which stay on the host"))
    width = max(len(f"{size:,}") for size, _ in rows)
    heading = f'With precision = "{given.precision}" and tiles = {given.tiles}, any plan needs at least:'
    return "\n".join([heading, *(f"  {size:{width},} B  {label}" for size, label in rows)])


def _largest(sizes: Mapping[str, int]) -> list[tuple[int, str]]:
    return [(sizes[name], f"  {name}") for name in sorted(sizes, key=lambda name: -sizes[name])[:_SHOWN]]
