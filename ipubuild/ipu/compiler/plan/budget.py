"""What one operator may use of a tile, beside the weights and the values that wait for later operators."""

import math

from ipubuild.ipu.chip.chip import APERTURE, APERTURE_END, ceil_div
from ipubuild.ipu.compiler.capacity import TENSOR_BYTES, USUAL_ROOM, Cause, NoRoom, Shortage
from ipubuild.ipu.compiler.graph import inputs, ir
from ipubuild.ipu.compiler.plan.choices import Choices
from ipubuild.ipu.compiler.plan.recipe import Machine
from ipubuild.ipu.compiler.remembering import remembered
from ipubuild.ipu.compiler.totals import state


def choose(graph: ir.Graph, machine: Machine, choices: Choices) -> tuple[int, int]:
    """The budget, and the allowance for each product's weights. A recipe that saves memory gives none."""
    room = _room(graph, machine)
    present = max(0, choices.asked.get(("budget",)) or room)
    asked = choices.count(("budget",), "", None, (None, present * 9 // 8, present * 3 // 2))
    allowance = max(0, room) * 2 // 3 // max(1, _products(graph))
    return (room, allowance) if asked is None else (asked, allowance * (asked >= room))


@remembered
def _products(graph: ir.Graph) -> int:
    counts = graph.counts()
    return sum(
        counts.get(node.name, 1) for node in graph.applications() if inputs.operator_of(node).multiplies
    )


@remembered
def _room(graph: ir.Graph, machine: Machine) -> int:
    """It refuses at once a value that could never fit."""
    used = inputs.final_uses(graph)
    ahead = inputs.weights(graph)
    weights, largest = ceil_div(sum(state(graph).values()), machine.tiles), 0
    for node in graph.operations():
        if isinstance(node, ir.Apply) and node.name in ahead:
            continue
        is_weight = isinstance(node, ir.Parameter | ir.Constant)
        uses = used[node.name] if is_weight else []
        if uses and all(use.purpose == "table" for use in uses):
            continue
        is_narrow = machine.precision == "fp8" and any(map(_may_be_fp8, uses))
        share = ceil_div(math.prod(node.shape) * (1 if is_narrow else 2), machine.tiles)
        is_whole = not is_weight or any(node.name == use.operand and use.purpose != "value" for use in uses)
        if share > TENSOR_BYTES and is_whole:
            cause: Cause = "weights" if is_weight else "values"
            detail = "That is its value alone, shared evenly."
            raise NoRoom(Shortage(cause, node.name, 0, share, TENSOR_BYTES, detail))
        if is_weight:
            weights += share * (len(node.sources) if isinstance(node, ir.Parameter) else 1)
        else:
            largest = max(largest, share)
    room = USUAL_ROOM - weights * 9 // 8 - largest
    return (room + APERTURE_END - APERTURE) * 4 // 5


def _may_be_fp8(use: inputs.Use) -> bool:
    """Whether it is a product's right operand, which an FP8 build stores in FP8 if it is a weight."""
    return "matrix" in use.purpose and bool(inputs.operator_of(use.reader).scaled())
