"""Walks the graph once, with no Repeat unrolled, and has each operator write its steps."""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import cast

from attrs import evolve, frozen

from ipubuild.ipu.chip.formats import Precision
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph import inputs, precision
from ipubuild.ipu.compiler.graph import ir as graph
from ipubuild.ipu.compiler.mid.ir import Mid, Probe, Repeat, Step, Value
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.ops._base import Elementwise
from ipubuild.ipu.compiler.plan.choices import Choices
from ipubuild.ipu.compiler.plan.lower import blobs, loops, statics, transposed
from ipubuild.ipu.compiler.plan.lower.arrays import Operand, Pending, Stored
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred
from ipubuild.ipu.compiler.plan.lower.draft import Draft, Work
from ipubuild.ipu.compiler.plan.lower.fusion import Term
from ipubuild.ipu.compiler.plan.lower.lowering import Lowering
from ipubuild.ipu.compiler.plan.lower.sums import Sum
from ipubuild.ipu.compiler.plan.lower.views import view_of
from ipubuild.ipu.compiler.plan.refine import grouping
from ipubuild.ipu.compiler.plan.setting import Setting
from ipubuild.ipu.compiler.remembering import remembered
from ipubuild.ipu.compiler.weights import WeightSet
from ipubuild.ipu.package.host import Host
from ipubuild.ipu.package.steps import Ending

_described, _needing_fp32 = remembered(inputs.described), remembered(precision.needed)


@frozen
class Lowered:
    """`demand` is the most bytes that an operator takes of a tile."""

    mid: Mid
    weights: dict[str, WeightSet]
    demand: int


def lower(source: graph.Graph, choices: Choices, setting: Setting) -> Lowered:
    """If the recipe groups sums that are too wide to be disjoint, it walks again with narrower ones."""
    lowered = _walked(source, choices, setting, {})
    if shares := grouping.shares(lowered.mid, Choices(choices.recipe, setting.machine.tiles)):
        choices.made.clear()
        return _walked(source, choices, setting, shares)
    return lowered


def _walked(source: graph.Graph, choices: Choices, setting: Setting, sum_tiles: Mapping[str, int]) -> Lowered:
    given = {each.name: each for each in _described(source, computed=True)}
    draft = Draft(setting, choices, given, sum_tiles)
    regions = _Walk(source, draft).regions()
    users = {node.name for node in source.given()}
    ending = Ending() if setting.diagnostic else source.ending
    host = Host(
        tuple(each for each in given.values() if each.name in users),
        tuple(draft.lookups),
        source.host,
        ending,
    )
    mid = Mid(draft.tiles, draft.values, {}, {}, regions, host, draft.state)
    # An integer input that only the host reads takes no room on the device, nor does one that is streamed.
    readers, streamed = mid.readers(), {name for arrays in source.streamed().values() for name in arrays}
    unread = {name for name in given if (draft.is_integer(name) or name in streamed) and not readers[name]}
    shapes = {name: each.shape for name, each in given.items() if name not in unread}
    shapes |= {each.name: (len(each.indices), each.columns) for each in draft.lookups}
    values = {
        name: value if value.role == "transient" else value.on(draft.home_of(value.operation))
        for name, value in draft.values.items()
        if name not in unread
    }
    mid, weights = blobs.weight_sets(evolve(mid, values=values, inputs=shapes), draft.homes, draft.tables)
    return Lowered(mid, weights, max(draft.demands, default=0))


class _Walk:
    def __init__(self, source: graph.Graph, draft: Draft) -> None:
        self._source, self._draft, self._diagnostic = source, draft, draft.setting.diagnostic
        self._held: dict[str, Stored | Pending] = {}
        self._readers, self._fp32 = source.only_readers(), _needing_fp32(source)
        self._narrowed: dict[
            tuple[str, str], Stored | Pending
        ] = {}  # By value, and by the loop that made it.
        self._waiting: dict[str, Deferred] = {}  # Results that only the next operator may put off further.

    def regions(self) -> tuple[Repeat, ...]:
        written: list[Repeat] = []
        for node in self._source.nodes:
            if isinstance(node, graph.Repeat):
                written += self._repeat(node)
            else:
                self._operation(node)
        results = {} if self._diagnostic else self._source.final()
        for value in results.values():
            self._operand(self._draft.work(value), value).stored({})  # The host reads any grid.
        self._flush()
        for value in dict.fromkeys(results.values()):
            names = {name: () for name in results if results[name] == value}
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

    def _precision(self, name: str) -> Precision:
        return "fp32" if name in self._fp32.stored else "fp16"

    def _converted(self, work: Work, name: str, wanted: Precision) -> Operand:
        x = self._operand(work, name)
        return cast(Lowering, x.reader).converted(x, wanted)

    def _in_fp16(self, work: Work, name: str) -> Stored | Pending:
        """Products that read the same value in FP32 share its conversion."""
        key = (name, "") if (name, "") in self._narrowed else (name, self._draft.loop)
        if key not in self._narrowed and self._operand(work, name).precision == "fp32":
            self._narrowed[key] = self._converted(work, name, "fp16").held
        return self._narrowed.get(key, self._held[name])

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
        summed = _after_products(node.body)
        for variable, carried in zip(variables, node.carried, strict=True):
            with draft.outside(before):
                initial = self._converted(variable, carried.initial, self._precision(carried.name))
            self._held[carried.name] = loops.variable(variable, initial, before, carried.yielded in summed)
        draft.loop, draft.iterations = node.name, node.count
        for each in node.inputs:
            self._input(work, each.name, each.shape)
        for operation in (*node.iterated, *node.body):
            self._operation(operation, is_iterated=operation in node.iterated)
        self._flush(but=[carried.yielded for carried in node.carried])
        yields: dict[str, str] = {}
        for index, (variable, carried) in enumerate(zip(variables, node.carried, strict=True)):
            writer, row_axis = (work / "yield").at(index), self._held[carried.name].row_axis
            self._operand(writer, carried.name).stored()
            layout = draft.values[variable.site].layout
            yielded = self._converted(writer, carried.yielded, self._precision(carried.name))
            view = yielded.in_rows_along(row_axis).stored({layout.grid: 0}).view
            made_here = {result for step in draft.steps for result in step.results} - {*yields.values()}
            yields[variable.site] = (writer.fetch if view.whole in made_here else writer.copy)(view, layout)
        for index, each in enumerate(() if self._diagnostic else node.outputs):
            reader = (draft.work(each.name) / "output").at(index)
            self._probe(reader, each.name, {reader.site: each.arrays})
        draft.loop, draft.iterations = "", 1
        return [
            Repeat(tuple(before)),
            Repeat(tuple(self._take()), node.name, node.count, yields, node.inputs),
        ]

    def _operation(self, node: graph.Operation, is_iterated: bool = False) -> None:
        match node:
            case graph.Columns():
                if node.is_transposed:  # The other columns are written with these.
                    self._project(node)
            case graph.Apply():
                self._apply(node)
            case _:
                self._given(node, self._draft.loop if is_iterated else "")

    def _given(self, node: graph.Input | graph.Parameter | graph.Constant, loop: str) -> None:
        draft = self._draft
        home = draft.choices.owners(("owners", "inputs", node.name), node.name, OwnerMap())
        work = Work(draft, node.name, home.size(draft.tiles))
        if isinstance(node, graph.Input):
            self._input(work, node.name, node.shape)
        else:
            self._held[node.name] = Lowering(work).weight(statics.given(node, node.name, loop)).held

    def _input(self, work: Work, name: str, shape: graph.Shape) -> None:
        own = self._precision(name)
        layout = work.rows_of(math.prod(shape[:-1]), shape[-1], own)
        self._draft.define(name, Value(work.operation, layout, OwnerMap(), own, role="input"))
        self._held[name] = Stored(view_of(name, shape), len(shape) - 1)

    def _apply(self, node: graph.Apply) -> None:
        work, operands = self._draft.work(node.name), [self._held[name] for name in node.operands]
        reads_weights = all(isinstance(held, Stored) and held.static for held in operands)
        is_unfolded = (
            reads_weights and ops.operator_class(node.op).folds and not isinstance(node, graph.Folded)
        )
        if is_unfolded or not reads_weights:
            self._flush(but=node.operands)
        if (operator := inputs.operator_of(node)).numerics == "fp16":
            for index, (name, purpose) in enumerate(zip_longest(node.operands, operator.purposes)):
                if name and purpose not in ("index", "mask", "addend"):
                    operands[index] = self._in_fp16((work / "operand").at(index), name)
        is_narrow = operator.numerics == "fp16" and "table" not in operator.purposes
        own = "fp16" if is_narrow else self._precision(node.name)
        weights: Precision = "fp32" if node.name in self._fp32.weights else "fp16"
        lowering = Lowering(work, node.op, node.attributes, not is_unfolded, own, weights)
        result = lowering.result(node.name, operands)
        assert result.shape == node.shape, f"{node.name} was lowered to {result.shape}, not {node.shape}"
        waits = not self._diagnostic and isinstance(result.held, Pending)
        self._held[node.name] = held = self._put_off(node, result) if waits else result.stored()
        is_on_device = isinstance(held, Stored) and not held.static and not result.is_integer()
        if self._diagnostic and is_on_device:
            self._probe(work / "probe", node.name, {node.name: ()})

    def _project(self, node: graph.Columns) -> None:
        work, adding = self._draft.work(node.product), self._draft.work(node.adder)
        self._flush(but=node.operands)
        x = Operand(self._in_fp16((work / "operand").at(0), node.operands[0]), Lowering(work))
        weight = self._operand(work, node.operands[1])
        bias = self._operand(adding, node.operands[2]).view() if node.operands[2:] else None
        matrix = (weight.transposed(1, 0) if node.op == "matmul" else weight).view()
        format, (batch, tokens, inner) = work.choose_format(work.name, not node.attributes["fp16"]), x.shape
        columns = node.start + node.shape[-1]
        split = transposed.Split(work, format, batch, tokens, inner, columns, node.start, node.plain_tiles)
        results = split.write(x.matrix(), matrix, adding, bias)
        self._held |= {node.adder: results[0], node.name: results[-1]}

    def _put_off(self, node: graph.Apply, result: Operand) -> Stored | Pending:
        """A chain waits for its one elementwise reader. Anything else holds more memory, and waits less."""
        held, reader, choices = cast(Pending, result.held), self._readers.get(node.name), self._draft.choices
        term, fusable, boundary = held.term, reader and _fuses(node, reader), ("open_boundaries", node.name)
        if isinstance(term, Term) and fusable and choices.fuses(node.name, term.work.role, (True, False)):
            if not any(isinstance(leaf.source, Sum) for leaf in term.leaves()):
                return held
        elif boundary in choices.asked and choices.pick(boundary, node.name, False):
            return result.stored()
        elif isinstance(term, Term) or not fusable:
            held = evolve(held, term=None)
        self._waiting[node.name] = held.deferred
        return held

    def _probe(self, work: Work, value: str, names: Mapping[str, tuple[str, ...]]) -> None:
        """`names` has the arrays of each port, if it is a stream."""
        x = self._operand(work, value)
        is_in_order = math.prod(x.shape[x.row_axis + 1 :]) == 1  # To the host, axes of size 1 are nothing.
        view = x.stored().view if is_in_order else x.view()
        if value in self._fp32.stored and self._draft.is_plain_weight(view):
            view = self._draft.in_fp32(view)
        layout = self._draft.layout_of(view)
        if layout is None or layout.shape != (1, view.rows, view.shape[-1]):
            layout = work.rows_of(view.rows, view.shape[-1], self._draft.precision_of(view))
        held = work.fetch(view, evolve(layout, replicas=1))
        self._draft.steps += [Probe(name, held, x.shape, arrays) for name, arrays in names.items()]


def _after_products(nodes: Sequence[graph.Operation]) -> set[str]:
    """The products, and what elementwise operators make of them."""
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, graph.Apply) and not isinstance(node, graph.Folded):
            operator = ops.operator_class(node.op)
            if operator.multiplies or (
                issubclass(operator, Elementwise) and found.intersection(node.operands)
            ):
                found.add(node.name)
    return found


def _fuses(node: graph.Apply, reader: graph.Apply) -> bool:
    return issubclass(ops.operator_class(reader.op), Elementwise) and reader.shape == node.shape
