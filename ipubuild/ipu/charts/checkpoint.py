"""Finds whether a search's checkpoint is the one that led to a package."""

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import prefixed
from ipubuild.core.tables import parse_json
from ipubuild.core.tasks.context import Context
from ipubuild.ipu.compiler.plan.recipe import parse
from ipubuild.ipu.compiler.search import checkpoint
from ipubuild.ipu.stages.plan import Planning
from ipubuild.ipu.stages.variant import read_mapping
from ipubuild.ipu.tasks.search.files import given


def own(context: Context, name: str, plan: Stage, cycles: int) -> checkpoint.Checkpoint | None:
    """The checkpoint, if it ended at this package's graph, recipe and cycles."""
    planning = context.engine.load(plan.args, Planning)
    mapping = given(context.root, context.variables["mapping"]) if "mapping" in context.variables else None
    document = parse_json(given(context.root, name).content, name)
    tiles = read_mapping(mapping, planning.machine)
    with prefixed(name):
        try:
            state = checkpoint.read(document, planning.graph, planning.machine, planning.scales, tiles)
        except checkpoint.OtherContext:
            return None
    # A search that gains nothing saves no recipe, and its own is the saved one with every choice filled in.
    has_recipe = state.recipe in (parse(planning.recipe).as_json(), state.origin)
    return state if has_recipe and all(last.cycles == cycles for last in state.history[-1:]) else None
