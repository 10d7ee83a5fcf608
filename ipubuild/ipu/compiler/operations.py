"""Describes each operation of a planned graph, so that a package can be profiled without its graph."""

from collections import defaultdict
from collections.abc import Iterator

from ipubuild.ipu.chip.calls import PARTIALS
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph.centring import uncentred
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.mid.ir import Compute, Copy, Mid, Probe
from ipubuild.ipu.package.operations import Operation


def described(graph: Graph, mid: Mid) -> tuple[Operation, ...]:
    """Lists the graph's operators and Repeats as the model has them, without what centring has added."""
    graph = uncentred(graph)
    operators = {node.name: node.op for node in graph.applications()}
    operators |= {loop.name: "repeat" for loop in graph.loops()}
    macs, sums, ports = _macs(graph), _grouped(_fused_sums(mid)), _grouped(_ports(mid))
    return tuple(
        Operation(name, operator, graph.modules.get(name, ()), macs.get(name, 0), sums[name], ports[name])
        for name, operator in operators.items()
    )


def _macs(graph: Graph) -> dict[str, int]:
    shapes = graph.shapes()
    return {
        node.name: ops.operator(node.op, node.attributes).macs(*(shapes[name] for name in node.operands))
        for node in graph.applications()
        if ops.operator_class(node.op).multiplies
    }


def _fused_sums(mid: Mid) -> Iterator[tuple[str, str]]:
    """Yields a product with each site that gathers or adds its partials in an elementwise reader's name."""
    copies = {step.site: step for step in mid.steps if isinstance(step, Copy)}
    for step in mid.steps:
        if isinstance(step, Compute) and step.kernel.kind == "elementwise":
            for name, (_, extent) in zip(step.operands, step.kernel.reads, strict=True):
                if extent == PARTIALS:
                    sites = [step.site]
                    while name in copies:
                        sites.append(name)
                        (name,) = copies[name].operands
                    yield from ((mid.values[name].operation, site) for site in sites)


def _ports(mid: Mid) -> Iterator[tuple[str, str]]:
    """Yields each port with the operation that writes it, looks it up, or else reads it first."""
    unread = {*mid.inputs, *(each.name for region in mid.regions for each in region.inputs)}
    lookups = {each.name for each in mid.host.lookups}
    for step in mid.steps:
        if isinstance(step, Probe):
            yield mid.values[step.value].operation, step.site
        else:
            for name in sorted(unread.intersection(step.operands)):
                unread.remove(name)
                yield mid.values[name if name in lookups else step.site].operation, name


def _grouped(pairs: Iterator[tuple[str, str]]) -> dict[str, tuple[str, ...]]:
    groups: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for operation, name in pairs:
        groups[operation.partition("~")[0]] += (name,)
    return groups
