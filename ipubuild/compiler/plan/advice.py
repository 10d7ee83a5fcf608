"""What would help a rule whose model does not fit."""

from ipubuild.compiler.capacity import Shortage
from ipubuild.compiler.graph import inputs, ir
from ipubuild.compiler.plan.budget import may_be_fp8
from ipubuild.compiler.plan.recipe import Machine
from ipubuild.target import chip


def advice(shortage: Shortage, graph: ir.Graph, machine: Machine, batch: int, recipe_file: str | None) -> str:
    """`recipe_file` is None if the recipe makes no choice."""
    cause, is_close = shortage.cause, shortage.needed <= shortage.available * 9 // 8
    has_fp8_weights = any(map(may_be_fp8, inputs.uses(graph)))
    has_loop = any(isinstance(node, ir.Repeat) for node in graph.nodes)
    remedies = {
        "more tiles": machine.tiles < chip.TILES,
        "a smaller batch": batch > 1 and cause != "weights",
        'precision = "fp8"': machine.precision == "fp16" and has_fp8_weights and cause != "tables",
        "a Repeat for layers that are alike": cause == "tables" and not has_loop,
        f"fewer choices in {recipe_file}": recipe_file is not None and (cause != "weights" or is_close),
        "the search task": cause == "values" and is_close,
    }
    *others, last = [remedy for remedy, helps in remedies.items() if helps] or [""]
    if not last:
        return "No setting of the rule would help: the model is too large for one chip."
    return f"Try {' or '.join(filter(None, [', '.join(others), last]))}."
