"""Walks the graph once, with no Repeat unrolled, and has each operator write its steps."""

import math

from attrs import evolve

from ipubuild.compiler import ops
from ipubuild.compiler.graph import ir as graph
from ipubuild.compiler.mid.ir import Probe, Repeat, Step, Value
from ipubuild.compiler.mid.layout import OwnerMap
from ipubuild.compiler.ops._base import Elementwise
from ipubuild.compiler.plan import statics
from ipubuild.compiler.plan.arrays import Operand, Pending, Stored
from ipubuild.compiler.plan.draft import Draft, Work
from ipubuild.compiler.plan.lowering import Lowering
from ipubuild.compiler.plan.views import view_of


class Walk:
    """With `diagnostic`, nothing is fused and the host reads the result of every operator on the device."""

    def __init__(self, source: graph.Graph, draft: Draft, diagnostic: bool) -> None:
        self._source, self._draft, self._diagnostic = source, draft, diagnostic
        self._held: dict[str, Stored | Pending] = {}
        self._readers = {} if diagnostic else _only_readers(source)
        self._biases: dict[str, graph.Apply] = {}  # Adds that their GELU will do.

    def steps(self) -> tuple[Step | Repeat, ...]:
        written: list[Step | Repeat] = []
        for node in self._source.nodes:
            if isinstance(node, graph.Repeat):
                written += self._repeat(node)
            else:
                self._operation(node)
        results = {} if self._diagnostic else self._source.results()
        for value in dict.fromkeys(results.values()):
            names = [name for name in results if results[name] == value]
            self._probe(self._draft.work(value) / "output", value, names)
        return (*written, *self._take())

    def _take(self) -> list[Step]:
        steps, self._draft.steps = self._draft.steps, []
        return steps

    def _operand(self, work: Work, name: str) -> Operand:
        return Operand(self._held[name], Lowering(work))

    def _repeat(self, node: graph.Repeat) -> list[Step | Repeat]:
        """Each yield gets a value of its own here.

        `yields.settle` later moves it into the loop's variable.
        """
        draft, work, variables = self._draft, self._draft.work(node.name), []
        for index, name in enumerate(node.invariant):  # A transpose that was put off must not be repeated.
            self._operand((work / "invariant").at(index), name).view()
        for index, carried in enumerate(node.carried):
            initial = self._operand(work, carried.initial).stored()
            view = initial.view
            variables.append((work / "carried").at(index).copy(view, work.rows_of(view.rows, view.shape[-1])))
            self._held[carried.name] = Stored(view_of(variables[-1], view.shape), initial.row_axis)
        before, draft.loop = self._take(), node.name
        for operation in (*node.iterated, *node.body):
            self._operation(operation, is_iterated=operation in node.iterated)
        yields: dict[str, str] = {}
        for index, (variable, carried) in enumerate(zip(variables, node.carried, strict=True)):
            writer, row_axis = (work / "yield").at(index), self._held[carried.name].row_axis
            view = self._operand(writer, carried.yielded).in_rows_along(row_axis).stored().view
            made_here = {result for step in draft.steps for result in step.results} - {*yields.values()}
            layout = draft.values[variable].layout
            yields[variable] = (writer.fetch if view.whole in made_here else writer.copy)(view, layout)
        draft.loop = ""
        return [*before, Repeat(node.name, node.count, yields, tuple(self._take()))]

    def _operation(self, node: graph.Operation, is_iterated: bool = False) -> None:
        draft = self._draft
        if isinstance(node, graph.Apply):
            self._apply(draft.work(node.name), node)
            return
        home = draft.choices.owners(("owners", "inputs", node.name), node.name, OwnerMap())
        work = Work(draft, node.name, home.size(draft.machine.tiles))
        if isinstance(node, graph.Input):
            layout = work.rows_of(math.prod(node.shape[:-1]), node.shape[-1])
            draft.define(node.name, Value(node.name, layout, OwnerMap(), role="input"))
            self._held[node.name] = Stored(view_of(node.name, node.shape), len(node.shape) - 1)
        else:
            static = statics.given(node, node.name, draft.loop if is_iterated else "")
            self._held[node.name] = Lowering(work).weight(static).held

    def _apply(self, work: Work, node: graph.Apply) -> None:
        draft, reader = self._draft, self._readers.get(node.name)
        if reader and reader.op == "gelu" and self._adds_vector(node):
            self._biases[node.name] = node
            return
        op, names = node.op, node.operands
        if names and names[0] in self._biases:
            op, names = "bias_gelu", self._biases[names[0]].operands
        result = Lowering(work, op, node.attributes).result(node.name, [self._held[name] for name in names])
        assert result.shape == node.shape, f"{node.name} was lowered to {result.shape}, not {node.shape}"
        if not draft.rewrites:
            result = result.in_rows_along(-1)
        fusable = draft.rewrites and isinstance(result.held, Pending) and reader and _fuses(node, reader)
        fused = fusable and draft.choices.pick(("plans", node.name, "fused"), node.name, True, (True, False))
        self._held[node.name] = held = result.held if fused else result.stored()
        is_on_device = isinstance(held, Stored) and not held.static and not result.is_integer()
        if self._diagnostic and is_on_device:
            self._probe(work / "probe", node.name, [node.name])

    def _adds_vector(self, node: graph.Apply) -> bool:
        if node.op != "add":
            return False
        x, y = (self._held[name].shape for name in node.operands)
        return x == node.shape and y[-1] == x[-1] and {*y[:-1]} <= {1}

    def _probe(self, work: Work, value: str, names: list[str]) -> None:
        x = self._operand(work, value)
        is_in_order = math.prod(x.shape[x.row_axis + 1 :]) == 1  # To the host, axes of size 1 are nothing.
        view = x.stored().view if is_in_order else x.view()
        source = self._draft.values.get(view.whole or "")
        in_place = (
            source and source.role != "parameter" and source.layout.shape == (1, view.rows, view.shape[-1])
        )
        layout = source.layout if source and in_place else work.rows_of(view.rows, view.shape[-1])
        held = work.fetch(view, evolve(layout, replicas=1))
        self._draft.steps += [Probe(name, held, x.shape) for name in names]


def _fuses(node: graph.Apply, reader: graph.Apply) -> bool:
    return issubclass(ops.operator_class(reader.op), Elementwise) and reader.shape == node.shape


def _only_readers(source: graph.Graph) -> dict[str, graph.Apply]:
    """For each value that just one operator reads, in the same region, that operator."""
    loops = [node for node in source.nodes if isinstance(node, graph.Repeat)]
    shared = {*source.results().values(), *(name for loop in loops for name in loop.invariant)}
    shared |= {name for loop in loops for each in loop.carried for name in (each.initial, each.yielded)}
    readers: dict[str, graph.Apply] = {}
    for node in source.operations():
        if isinstance(node, graph.Apply):
            shared |= readers.keys() & {*node.operands}
            readers |= dict.fromkeys(node.operands, node)
    return {name: reader for name, reader in readers.items() if name not in shared}
