"""Writes terms as a graph: the host's steps, the device's operators, and loops."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import asdict

from ipubuild.core import codec
from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.nodes import constant
from ipubuild.ipu.compiler.graph.verify import verify
from ipubuild.ipu.models.onnx.modules import merged
from ipubuild.ipu.models.onnx.rolling import PRODUCTS, Loop, loops
from ipubuild.ipu.models.onnx.terms import Term, upstream
from ipubuild.ipu.package.modules import Module, common, of_loop
from ipubuild.ipu.package.steps import Ending, Step

Layers = tuple[Term, ...]  # One term, or the same one in each layer of a loop.


def graph(inputs: Sequence[Term], outputs: Mapping[str, Term]) -> ir.Graph:
    ending = upstream(outputs.values(), lambda term: term.place == "ending")
    plain = {name: term for name, term in outputs.items() if term.is_float and term.place != "ending"}
    needed = dict.fromkeys(
        [
            *(each for term in ending for each in term.operands),
            *(outputs[name] for name in outputs if name not in plain),
        ]
    )
    read = [term for term in needed if term.place in ("device", "either")]
    if not (plain or read):
        raise BuildError(
            "its outputs are integers that need no work on the device, so there is nothing to compile"
        )
    terms = upstream([*plain.values(), *read], lambda term: term.place != "host")
    found, unrolled = loops(terms)
    starts = {loop.layers[0][0]: loop for loop in found}
    rolled = {term for loop in found for layer in loop.layers for term in layer}
    writer = _Writer(inputs, [*outputs], _at_the_ends(terms, rolled))
    results = {writer.name(f"{term.name}.result"): term for term in read}
    writer.unread = plain | results
    for term in terms:
        if term in starts:
            writer.loop(starts[term])
        elif term not in rolled and not term.is_static:
            writer.value((term,))
    renamed = [(name, writer.value((term,))) for name, term in writer.unread.items()]
    for name, term in results.items():
        writer.result(name, term)
    named = [(name, name if name in plain else writer.output(term)) for name, term in outputs.items()]
    is_plain = not writer.ending and len(renamed) == len(plain)  # Or loops would put their outputs first.
    last = Ending() if is_plain else Ending(tuple(writer.ending), tuple(named))
    written = ir.Graph(
        tuple(writer.nodes), (), tuple(renamed), tuple(writer.steps), writer.modules, last, unrolled
    )
    verify(written)
    return written


def _at_the_ends(terms: Sequence[Term], rolled: set[Term]) -> set[Term]:
    """The products to keep out of FP8: the first on any path and the last, unless that would be all."""
    products = {term for term in terms if term.op in PRODUCTS and not term.is_static}
    before = {*upstream(operand for term in products for operand in term.operands)}
    after: set[Term] = set()
    for term in terms:
        after |= {term} if any(each in after or each in products for each in term.operands) else set()
    ends = products - (before & after) - rolled
    return set() if ends == products else ends


class _Writer:
    """`unread` has the results, by name, less those that the host reads in a loop."""

    def __init__(self, inputs: Sequence[Term], outputs: Sequence[str], in_fp16: set[Term]) -> None:
        self.nodes: list[ir.Operation | ir.Repeat] = [
            ir.Input(each.name, each.shape or (1,), (), not each.is_float, "" if each.is_float else each.type)
            for each in inputs
        ]
        self.steps: list[Step] = []
        self.ending: list[Step] = []
        self.unread: dict[str, Term] = {}
        self._after: dict[Term, str] = {}
        self.modules: dict[str, Module] = {}
        self._in_fp16, self._taken = in_fp16, {*outputs, *(each.name for each in inputs)}
        self._names: dict[Layers, str] = {(each,): each.name for each in inputs}
        self._on_host: dict[Term, str] = {each: each.name for each in inputs if each.shape}
        self._body: list[ir.Operation] = []
        self._loop: Module = ()

    def value(self, layers: Layers) -> str:
        """Writes it, after any weights and constants that it needs, unless it has been written."""
        waiting = [wanted := _distinct(layers)]
        while waiting:
            if (last := waiting.pop()) in self._names:
                continue
            if missing := [each for each in _operands(last) if each not in self._names]:
                waiting += [last, *missing[::-1]]
            else:
                node = self._node(last)
                self._names[last] = node.name
                (self._body if len(last) > 1 else self.nodes).append(node)
        return self._names[wanted]

    def result(self, name: str, term: Term) -> None:
        """Gives the ending a result."""
        self._after[term] = self._step(self.ending, term, "reshape", [name])

    def output(self, end: Term) -> str:
        """Writes the steps of the ending that make it. The results that they read must have been named."""
        for term in upstream([end], lambda each: each.place == "ending" and each not in self._after):
            operands = [self._after.get(each) or self._host(each) for each in term.operands]
            self._after[term] = self._step(self.ending, term, term.op, operands)
        return self._after.get(end) or self._step(self.ending, end, "cast", [self._host(end)])

    def loop(self, loop: Loop) -> None:
        name, layers = self.name("layers"), list(zip(*loop.layers, strict=True))
        self._loop = of_loop(name, len(loop.layers))
        variables = [(self.name(f"{name}.x"), self.value((first,))) for first, _ in loop.carried]
        for (variable, _), (first, at) in zip(variables, loop.carried, strict=True):
            self._names[first, *layers[at][:-1]] = variable
        inputs = [self._input(name, each) for each in loop.inputs]
        for each in layers:
            self.value(each)
        outputs = self._outputs(layers, {layers[at][-1] for _, at in loop.carried})
        carried = [
            ir.Carried(variable, first.shape or (1,), initial, self._names[layers[at]])
            for (variable, initial), (first, at) in zip(variables, loop.carried, strict=True)
        ]
        self._names |= {
            layers[at][-1:]: each.name for each, (_, at) in zip(carried, loop.carried, strict=True)
        }
        # Another loop may have the same weights, and then needs parameters of its own.
        self._names = {each: written for each, written in self._names.items() if len(each) == 1}
        body, self._body = self._body, []
        local = {each.name for each in (*body, *carried)} | {each.name for each in inputs}
        invariant = sorted({operand for node in body for operand in node.operands} - local)
        iterated = tuple(node for node in body if isinstance(node, ir.Parameter))
        operations = tuple(node for node in body if not isinstance(node, ir.Parameter))
        if module := common(filter(None, (merged(term.module for term in each) for each in layers))):
            self.modules[name] = module
        parts = tuple(carried), tuple(invariant), iterated, operations, tuple(inputs), tuple(outputs)
        self.nodes.append(ir.Repeat(name, len(loop.layers), *parts))

    def _input(self, loop: str, layers: Layers) -> ir.Stream:
        arrays = tuple(self.value((each,)) for each in layers)
        self._names[layers] = self.name(f"{loop}.input")
        return ir.Stream(self._names[layers], layers[0].shape or (1,), arrays)

    def _outputs(self, layers: Sequence[Layers], kept: set[Term]) -> list[ir.Stream]:
        """The results among a loop's terms, but for those that are still there when it has ended."""
        names: dict[Term, list[str]] = defaultdict(list)
        for name, term in self.unread.items():
            names[term] += [name] * (term not in kept)
        streams = [
            ir.Stream(self._names[each], each[0].shape or (1,), arrays)
            for each in layers
            for arrays in itertools.zip_longest(*(names[term] for term in each), fillvalue="")
        ]
        for name in filter(None, (name for each in streams for name in each.arrays)):
            del self.unread[name]
        return streams

    def _node(self, layers: Layers) -> ir.Operation:
        term = layers[0]
        shape = term.shape or (1,)
        if term.place == "host":
            return ir.Input(self._host(term), shape, (), not term.is_float)
        name = self.name(term.name)
        if term.op == "constant":
            return constant(name, term.known())
        if term.op == "tensor":
            return ir.Parameter(name, shape, (), tuple((ir.Tensor(each.name, shape),) for each in layers))
        if module := self._module(layers):
            self.modules[name] = module
        op, attributes = _operator(term)
        attributes |= {"fp16": True} if term in self._in_fp16 and op != "attention" else {}
        complete = codec.unstructure(asdict(ops.operator(op, codec.unstructure(attributes))))
        return ir.Apply(name, shape, tuple(self._names[each] for each in _operands(layers)), op, complete)

    def _module(self, layers: Layers) -> Module:
        """If the file has no modules, a term that joins several nodes is known by their names."""
        stored = merged(origin.module for term in layers for origin in term.origins)
        if stored or len(layers[0].origins) == 1:
            return stored
        loop = self._loop if len(layers) > 1 else ()
        return *loop, *merged((origin.name,) for origin in layers[0].origins)

    def _host(self, end: Term) -> str:
        for term in upstream([end], lambda each: each not in self._on_host and not each.is_static):
            if term.op == "input":  # A scalar, which the user gives with the shape [1].
                self._on_host[term] = self._step(self.steps, term, "reshape", [term.name])
            else:
                self._on_host[term] = self._step(self.steps, term, term.op, [*map(self._host, term.operands)])
        if end not in self._on_host:
            self._on_host[end] = self._step(self.steps, end, "constant", ())
        return self._on_host[end]

    def _step(self, steps: list[Step], term: Term, op: str, operands: Sequence[str]) -> str:
        axes = term.attributes.get("axes", ()) if op == term.op else ()
        data = term.known().tobytes() if op == "constant" else b""
        steps.append(Step(self.name(term.name), op, tuple(operands), term.shape, term.type, axes, data))
        return steps[-1].name

    def name(self, wanted: str) -> str:
        """A unique name, with none of the marks that part the names of sites."""
        plain = re.sub(r"[^\w]+", ".", wanted).strip(".") or "value"
        names = itertools.chain([plain], (f"{plain}_{number}" for number in itertools.count(2)))
        self._taken.add(name := next(each for each in names if each not in self._taken))
        return name


def _distinct(layers: Layers) -> Layers:
    return layers[:1] if len({*layers}) == 1 else layers


def _operands(layers: Layers) -> list[Layers]:
    """Those that the device reads."""
    count = 0 if layers[0].place == "host" else 1 if layers[0].op == "gather" else None
    return [_distinct(each) for each in zip(*(term.operands for term in layers), strict=True)][:count]


def _operator(term: Term) -> tuple[str, dict[str, Any]]:
    """The device's operator for a term. Its shapes have at least one axis."""
    axes = term.attributes.get("axes", ())
    match term.op:
        case "reshape" | "cast" | "broadcast":
            return "broadcast" if term.op == "broadcast" else "reshape", {"to": term.shape or (1,)}
        case "sum" | "max":
            return term.op, {"axes": axes, "keepdims": True}
        case "concat":
            return "concat", {"axis": axes[0]}
        case "gather":
            indices = (term.operands[1].known().astype(int) % term.operands[0].shape[axes[0]]).tolist()
            if indices == [*range(indices[0], indices[0] + len(indices))]:
                return "slice", {"axis": axes[0], "start": indices[0], "stop": indices[-1] + 1}
            return "take", {"axis": axes[0], "indices": indices}
    return term.op, dict(term.attributes)
