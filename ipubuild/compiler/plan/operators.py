"""Walks the graph once, with no Repeat unrolled, and writes each operator's steps."""

from collections import Counter
from collections.abc import Sequence

from attrs import evolve

from ipubuild.compiler.graph import ir as graph
from ipubuild.compiler.mid.ir import Probe, Repeat, Step, Value
from ipubuild.compiler.mid.layout import Layout, OwnerMap
from ipubuild.compiler.plan import products
from ipubuild.compiler.plan.attention import attention
from ipubuild.compiler.plan.draft import Draft, Work
from ipubuild.compiler.plan.rowwise import rowwise
from ipubuild.compiler.plan.spreading import by_rows
from ipubuild.compiler.plan.transposition import transpose
from ipubuild.compiler.plan.views import View, concatenated, view_of
from ipubuild.target.calls import Kernel


class Walk:
    """With `diagnostic`, nothing is fused and the host reads every operator's result."""

    def __init__(self, source: graph.Graph, draft: Draft, diagnostic: bool) -> None:
        self._source, self._draft, self._diagnostic = source, draft, diagnostic
        self._views: dict[str, View] = {}
        self._fused = {} if diagnostic else _biases_before_gelu(source)

    def steps(self) -> tuple[Step | Repeat, ...]:
        written: list[Step | Repeat] = []
        for node in self._source.nodes:
            if isinstance(node, graph.Repeat):
                written += self._repeat(node)
            else:
                self._operation(node)
        for name in () if self._diagnostic else dict.fromkeys(self._source.outputs):
            self._probe(self._draft.work(name) / "output", name)
        return (*written, *self._take())

    def _take(self) -> list[Step]:
        steps, self._draft.steps = self._draft.steps, []
        return steps

    def _repeat(self, node: graph.Repeat) -> list[Step | Repeat]:
        """Each yield gets a value of its own here.

        `yields.settle` later moves it into the loop's variable.
        """
        work, variables = self._draft.work(node.name), []
        for index, carried in enumerate(node.carried):
            initial = self._views[carried.initial]
            variables.append((work / "carried").at(index).copy(initial, _rows_of(initial, work.tiles)))
            self._views[carried.name] = view_of(variables[-1], carried.shape)
        before = self._take()
        for operation in (*node.iterated, *node.body):
            self._operation(operation)
        yields: dict[str, str] = {}
        for index, (variable, carried) in enumerate(zip(variables, node.carried, strict=True)):
            view, layout = self._views[carried.yielded], self._draft.values[variable].layout
            made_here = {result for step in self._draft.steps for result in step.results} - {*yields.values()}
            writer = (work / "yield").at(index)
            yields[variable] = (writer.fetch if view.whole in made_here else writer.copy)(view, layout)
        return [*before, Repeat(node.name, node.count, yields, tuple(self._take()))]

    def _operation(self, node: graph.Operation) -> None:
        draft = self._draft
        if isinstance(node, graph.Input | graph.Parameter):
            self._views[node.name] = view = view_of(node.name, node.shape)
            home = draft.choices.owners(("owners", "inputs", node.name), node.name, OwnerMap())
            if isinstance(node, graph.Input):
                layout = _rows_of(view, home.size(draft.machine.tiles))
                draft.define(node.name, Value(node.name, layout, OwnerMap(), role="input"))
            return
        work = draft.work(node.name)
        if node.name in self._fused:
            return
        biased = self._fused.get(node.operands[0])
        operands = [self._views[name] for name in (biased or node).operands]
        self._views[node.name] = _emit(work, node, operands).reshaped(*node.shape)
        if self._diagnostic:
            self._probe(work / "probe", node.name)

    def _probe(self, work: Work, name: str) -> None:
        view = self._views[name]
        value = self._draft.values.get(view.whole or "")
        in_place = (
            value and value.role != "parameter" and value.layout.shape == (1, view.rows, view.shape[-1])
        )
        layout = value.layout if value and in_place else _rows_of(view, work.tiles)
        held = work.fetch(view, evolve(layout, replicas=1))
        self._draft.steps.append(Probe(name, held, view.shape))


def _emit(work: Work, node: graph.Operation, operands: Sequence[View]) -> View:
    x, *others = operands
    match node:
        case graph.Gemm():
            return products.dense(work, products.choose_format(work, node.name, not node.fp16), x, others[0])
        case graph.Add() if _is_vector(others[0].shape, x.shape):
            return rowwise(work, Kernel("add"), [x], others)
        case graph.Add():
            return rowwise(work, Kernel("add"), [x, others[0].broadcast(x.shape)], [])
        case graph.Gelu():
            return rowwise(work, Kernel("bias_gelu" if others else "gelu", exact=node.exact), [x], others)
        case graph.LayerNorm():
            return rowwise(work, Kernel("layernorm"), [x], others, node.epsilon)
        case graph.Attention():
            return attention(work, x, others[0], others[1], node.heads)
        case graph.Broadcast():
            return x.broadcast(node.shape)
        case graph.Slice():
            return x.sliced(node.axis, node.start, node.start + node.shape[node.axis])
        case graph.Transpose():
            return transpose(work, x, node.axes)
        case graph.Concat():
            return concatenated(operands, node.axis)
    assert isinstance(node, graph.Reshape)
    return x


def _rows_of(view: View, tiles: int) -> Layout:
    return by_rows(1, view.rows, view.shape[-1], tiles)


def _is_vector(shape: graph.Shape, beside: graph.Shape) -> bool:
    return shape[-1] == beside[-1] and set(shape[:-1]) <= {1}


def _biases_before_gelu(source: graph.Graph) -> dict[str, graph.Add]:
    """The additions of a vector that only a GELU in the same region reads."""
    loops = [node for node in source.nodes if isinstance(node, graph.Repeat)]
    carried = [each for loop in loops for each in loop.carried]
    shapes = {each.name: each.shape for each in carried} | {
        node.name: node.shape for node in source.operations()
    }
    readers = Counter(name for node in source.operations() for name in node.operands)
    readers.update([*source.outputs, *(name for each in carried for name in (each.initial, each.yielded))])
    readers.update(name for loop in loops for name in loop.invariant)
    activated = {node.operands[0] for node in source.operations() if isinstance(node, graph.Gelu)}
    return {
        node.name: node
        for node in source.operations()
        if isinstance(node, graph.Add) and node.name in activated and readers[node.name] == 1
        if _is_vector(shapes[node.operands[1]], node.shape)
    }
