"""Walks the graph once, with no Repeat unrolled, and has each operator write its steps."""

import math
from collections.abc import Sequence
from typing import cast

from attrs import evolve

from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph import ir as graph
from ipubuild.ipu.compiler.mid.ir import Probe, Repeat, Step, Value
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.ops._base import Elementwise
from ipubuild.ipu.compiler.plan import loops, products, projections, statics, transposed
from ipubuild.ipu.compiler.plan.arrays import Operand, Pending, Stored
from ipubuild.ipu.compiler.plan.deferred import Deferred
from ipubuild.ipu.compiler.plan.draft import Draft, Work
from ipubuild.ipu.compiler.plan.fusion import Term
from ipubuild.ipu.compiler.plan.lowering import Lowering
from ipubuild.ipu.compiler.plan.sums import Sum
from ipubuild.ipu.compiler.plan.views import view_of


class Walk:
    """With `diagnostic`, nothing is fused and the host reads the result of every operator on the device."""

    def __init__(self, source: graph.Graph, draft: Draft, diagnostic: bool) -> None:
        self._source, self._draft, self._diagnostic = source, draft, diagnostic
        self._held: dict[str, Stored | Pending] = {}
        self._readers = {} if diagnostic else _only_readers(source)
        self._biases: dict[str, graph.Apply] = {}  # Adds that their GELU will do.
        found = projections.find(source) if draft.rewrites and not diagnostic else []
        self._projections = {node.name: each for each in found for node in (each.product, each.last)}
        self._waiting: dict[str, Deferred] = {}  # Results that only the next operator may put off further.

    def regions(self) -> tuple[Repeat, ...]:
        written: list[Repeat] = []
        for node in self._source.nodes:
            if isinstance(node, graph.Repeat):
                written += self._repeat(node)
            else:
                self._operation(node)
        self._flush()
        results = {} if self._diagnostic else self._source.results()
        for value in dict.fromkeys(results.values()):
            names = [name for name in results if results[name] == value]
            self._probe(self._draft.work(value) / "output", value, names)
        return (*written, Repeat(tuple(self._take())))

    def _take(self) -> list[Step]:
        steps, self._draft.steps = self._draft.steps, []
        return steps

    def _flush(self, but: Sequence[str] = ()) -> None:
        waiting, self._waiting = self._waiting, {}
        for name, deferred in waiting.items():
            if name not in but:
                deferred.view()

    def _operand(self, work: Work, name: str) -> Operand:
        return Operand(self._held[name], Lowering(work))

    def _repeat(self, node: graph.Repeat) -> list[Repeat]:
        """Each yield gets a value of its own here.

        `yields.settle` later moves it into the loop's variable.
        """
        draft, work, before = self._draft, self._draft.work(node.name), self._take()
        variables = [(work / "carried").at(index) for index in range(len(node.carried))]
        with draft.outside(before):
            self._flush(but=[carried.initial for carried in node.carried])
            # A transpose that was put off must not be repeated.
            for index, name in enumerate(node.invariant):
                self._operand((work / "invariant").at(index), name).view()
        for variable, carried in zip(variables, node.carried, strict=True):
            self._held[carried.name] = loops.variable(variable, self._operand(work, carried.initial), before)
        draft.loop = node.name
        for operation in (*node.iterated, *node.body):
            self._operation(operation, is_iterated=operation in node.iterated)
        self._flush(but=[carried.yielded for carried in node.carried])
        yields: dict[str, str] = {}
        for index, (variable, carried) in enumerate(zip(variables, node.carried, strict=True)):
            writer, row_axis = (work / "yield").at(index), self._held[carried.name].row_axis
            self._operand(writer, carried.name).stored()
            layout, yielded = draft.values[variable.site].layout, self._operand(writer, carried.yielded)
            view = yielded.in_rows_along(row_axis).stored([layout.grid]).view
            made_here = {result for step in draft.steps for result in step.results} - {*yields.values()}
            yields[variable.site] = (writer.fetch if view.whole in made_here else writer.copy)(view, layout)
        draft.loop = ""
        return [Repeat(tuple(before)), Repeat(tuple(self._take()), node.name, node.count, yields)]

    def _operation(self, node: graph.Operation, is_iterated: bool = False) -> None:
        draft = self._draft
        if isinstance(node, graph.Apply):
            work, projection = draft.work(node.name), self._projections.get(node.name)
            if projection and node is projection.last:
                self._project(projection)
            elif not projection and node.name not in self._held:
                self._apply(work, node)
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
        operands = [self._held[name] for name in names]
        if not all(isinstance(held, Stored) and held.static for held in operands):
            self._flush(but=names)
        result = Lowering(work, op, node.attributes).result(node.name, operands)
        assert result.shape == node.shape, f"{node.name} was lowered to {result.shape}, not {node.shape}"
        if not draft.rewrites:
            result = result.in_rows_along(-1)
        waits = draft.rewrites and not self._diagnostic and isinstance(result.held, Pending)
        self._held[node.name] = held = self._put_off(node, result) if waits else result.stored()
        is_on_device = isinstance(held, Stored) and not held.static and not result.is_integer()
        if self._diagnostic and is_on_device:
            self._probe(work / "probe", node.name, [node.name])

    def _project(self, projection: projections.Projection) -> None:
        """Computes a product and its bias, with attention's values transposed if that is chosen."""
        product, add, draft = projection.product, projection.add, self._draft
        work, adding = draft.work(product.name), draft.work(projection.last.name)
        x, weight = (self._operand(work, name) for name in product.operands)
        bias = self._operand(adding, add.operands[1]) if add else None
        if weight.is_weight and not x.is_weight and (bias is None or bias.is_weight):
            matrix = (weight.transposed(1, 0) if product.op == "matmul" else weight).view()
            format = products.choose_format(work, work.name, not product.attributes["fp16"])
            batch, tokens, inner = x.shape
            split = transposed.Split(work, format, batch, tokens, inner, product.shape[-1], projection.start)
            if draft.is_parameter(matrix) and split.is_chosen():
                self._flush(but=product.operands)
                results = split.write(x.matrix(), matrix, adding, bias.view() if bias else None)
                self._held |= {projection.last.name: results[0], projection.values: results[-1]}
                return
        self._apply(work, product)
        if add:
            self._apply(adding, add)

    def _put_off(self, node: graph.Apply, result: Operand) -> Stored | Pending:
        """A chain waits for its one elementwise reader. Anything else holds more memory, and waits less."""
        held, reader, choices = cast(Pending, result.held), self._readers.get(node.name), self._draft.choices
        fusable, path = reader and _fuses(node, reader), ("plans", node.name, "fused")
        if isinstance(held.term, Term) and fusable and choices.pick(path, node.name, True, (True, False)):
            if not any(isinstance(leaf.source, Sum) for leaf in held.term.leaves()):
                return held
        elif choices.asked.get(("open_boundaries", node.name)):
            return result.stored()
        elif isinstance(held.term, Term) or not fusable:
            held = evolve(held, term=None)
        self._waiting[node.name] = held.deferred
        return held

    def _adds_vector(self, node: graph.Apply) -> bool:
        if node.op != "add":
            return False
        x, y = (self._held[name].shape for name in node.operands)
        return x == node.shape and y[-1] == x[-1] and {*y[:-1]} <= {1}

    def _probe(self, work: Work, value: str, names: list[str]) -> None:
        x = self._operand(work, value)
        is_in_order = math.prod(x.shape[x.row_axis + 1 :]) == 1  # To the host, axes of size 1 are nothing.
        view = x.stored().view if is_in_order else x.view()
        layout = self._draft.layout_of(view)
        if layout is None or layout.shape != (1, view.rows, view.shape[-1]):
            layout = work.rows_of(view.rows, view.shape[-1])
        held = work.fetch(view, evolve(layout, replicas=1))
        self._draft.steps += [Probe(name, held, x.shape) for name in names]


def _fuses(node: graph.Apply, reader: graph.Apply) -> bool:
    return issubclass(ops.operator_class(reader.op), Elementwise) and reader.shape == node.shape


def _only_readers(source: graph.Graph) -> dict[str, graph.Apply]:
    """For each value that just one operator reads, in the same region, that operator."""
    readers = source.readers().items()
    return {
        name: first for name, (first, *others) in readers if first and all(each is first for each in others)
    }
