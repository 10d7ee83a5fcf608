"""From an ONNX file to a graph, top to bottom."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import checker, helper

from ipubuild.core.errors import BuildError, prefixed, suggestion
from ipubuild.ipu.chip.formats import LARGEST_FP16
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.onnx import modules, support, writer
from ipubuild.ipu.models.onnx.arrays import reshape
from ipubuild.ipu.models.onnx.caches import caches, present
from ipubuild.ipu.models.onnx.decoder import Decoder, require_same_positions
from ipubuild.ipu.models.onnx.file import FLOATS, STANDARD, File, opset, type_of
from ipubuild.ipu.models.onnx.operators import TABLE
from ipubuild.ipu.models.onnx.operators.node import Node
from ipubuild.ipu.models.onnx.patterns import recognised
from ipubuild.ipu.models.onnx.shapes import bound, check_declared
from ipubuild.ipu.models.onnx.stored import digest
from ipubuild.ipu.models.onnx.terms import Term, Terms
from ipubuild.ipu.models.onnx.tidying import in_order, opset_of, tidied
from ipubuild.ipu.package.decoding import LOGITS
from ipubuild.ipu.package.steps import Array

# What a node's faulty inputs or attributes can raise.
_FAULTS = (BuildError, ValueError, TypeError, IndexError, ArithmeticError, checker.ValidationError)
_PASS_NO_MASK = ("MatMul", "Gemm", "Conv", "Shape", "Size")
# ONNX Runtime's optimiser writes the first at any opset, and ONNX's checker refuses the second at opset 18.
_CHECKED_AT = {"LayerNormalization": 17, "GroupNormalization": 21}
_ODD_CONTEXTS = 11, 13  # Sizes that no other axis is likely to have.


def imported(
    file: File, sizes: Mapping[str, int], outputs: Sequence[str] = (), context: int = 0
) -> tuple[Graph, dict[str, str]]:
    """The graph, and the digest of each weight that it names.

    `sizes` has the symbolic dimensions, and `outputs` those to keep, or none for all. A decoder has a
    `context` in their place.
    """
    written, digests = _written(file, sizes, outputs, context, reads_weights=True)
    return written, {tensor.name: digests[tensor.name] for tensor in written.tensors()}


def outline(file: File, sizes: Mapping[str, int], outputs: Sequence[str] = (), context: int = 0) -> Graph:
    """The graph, with no tensor read unless it may be a mask, or a shape or the host needs its values."""
    return _written(file, sizes, outputs, context, reads_weights=False)[0]


def _written(
    file: File, sizes: Mapping[str, int], outputs: Sequence[str], context: int, reads_weights: bool
) -> tuple[Graph, dict[str, str]]:
    with prefixed(file.name):
        file = tidied(file)
        if context:
            return _of_decoder(file, context, reads_weights)
        declared = {each.name: each for each in file.model.graph.output}
        if unknown := [name for name in outputs if name not in declared]:
            hint = suggestion(unknown[0], declared)
            raise BuildError(f"`outputs` has {unknown[0]!r}, which is none of its outputs. {hint}")
        nodes, values = _prepared(file, kept := [*outputs] or [*declared], reads_weights)
        given = file.inputs()
        shapes = bound(given, sizes)
        inputs = [values.input(each, shapes[each.name]) for each in given]
        values.run(nodes)
        results = {name: values.output(declared[name], sizes) for name in kept}
        return writer.graph([each for each in inputs if each.size], results), values.digests


def _of_decoder(file: File, context: int, reads_weights: bool) -> tuple[Graph, dict[str, str]]:
    def step(context: int, reads_weights: bool) -> tuple[Decoder, Term, dict[str, str]]:
        nodes, values = _prepared(file, [LOGITS, *map(present, caches(file, 1))], reads_weights)
        return *values.step(nodes, context), values.digests

    decoder, logits, digests = step(context, reads_weights)
    if not decoder.takes_positions:
        require_same_positions(*(step(each, reads_weights=False)[1] for each in _ODD_CONTEXTS))
    return writer.graph(decoder.inputs, {LOGITS: logits}), digests


def _prepared(
    file: File, outputs: Sequence[str], reads_weights: bool
) -> tuple[list[onnx.NodeProto], "_Values"]:
    nodes = in_order(file.model.graph, outputs)
    support.check_operators(file, nodes)
    return nodes, _Values(file, set() if reads_weights else _plain_weights(file, nodes))


def _plain_weights(file: File, nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The float tensors that are no single numbers, and no matrices that could mask a softmax's scores."""
    scores: set[str] = set()
    for node in reversed(nodes):
        if node.op_type == "Softmax":
            scores.update(node.input)
        elif node.op_type == "Attention":
            scores.update(node.input[3:4])
        elif node.op_type not in _PASS_NO_MASK and not scores.isdisjoint(node.output):
            scores.update(node.input)
    return {
        name
        for name, tensor in file.tensors().items()
        if tensor.data_type in FLOATS and math.prod(tensor.dims) > 1
        if name not in scores or len(tensor.dims) == 1
    }


class _Values:
    """The term for each name in the file. Those in `unread` are taken for weights, and get no digest."""

    def __init__(self, file: File, unread: set[str]) -> None:
        self._unread = unread
        self._file, self._tensors, self._opset = file, file.tensors(), opset(file.model)
        self._terms = Terms(lambda name: file.array(self._tensors[name]))
        self._named: dict[str, Term] = {}
        self._decoder: Decoder | None = None
        self.digests: dict[str, str] = {}
        self._context = checker.C.CheckerContext()
        self._context.ir_version = onnx.IR_VERSION

    def input(self, given: onnx.ValueInfoProto, shape: tuple[int, ...]) -> Term:
        """An input with no elements, such as an empty cache, is a constant."""
        with prefixed(f"the input {given.name}", ValueError):
            type = type_of(given.type.tensor_type.elem_type)
            term = self._terms.leaf("input", given.name, shape, type)
        self._terms.name = given.name
        read = term.apply("cast") if type == "bool" else term
        self._named[given.name] = read if term.size else self._terms.constant(np.zeros(shape, type))
        return term

    def run(self, nodes: Sequence[onnx.NodeProto]) -> None:
        for node in nodes:
            if node.op_type == "Constant" and node.output[0] in self._tensors:
                continue
            with prefixed(f"the {node.op_type} node {support.label(node)!r}", _FAULTS):
                results = self._branch(node) if node.op_type == "If" else self._results(node)
                self._named |= zip(node.output, map(recognised, results), strict=False)

    def step(self, nodes: Sequence[onnx.NodeProto], context: int) -> tuple[Decoder, Term]:
        """Runs a decoder's nodes for one token, and gives its logits."""
        with prefixed("its inputs", ValueError):
            self._decoder = decoder = Decoder(self._file, self._terms, context)
        self._named |= decoder.named
        self.run(nodes)
        with prefixed("its outputs", (ValueError, IndexError)):
            decoder.finish(
                logits := self._value(LOGITS), {name: self._value(name) for name in decoder.presents}
            )
            return decoder, reshape(logits, (1, 1, logits.size))

    def output(self, declared: onnx.ValueInfoProto, sizes: Mapping[str, int]) -> Term:
        with prefixed(f"the output {declared.name}", ValueError):
            term = self._value(declared.name)
            if not term.size:
                raise ValueError("it holds no values; name the others in the rule's `outputs`")
            check_declared(declared, term.shape, sizes)
            return term

    def _results(self, node: onnx.NodeProto) -> list[Term]:
        self._terms.name, self._terms.module = support.label(node), modules.of_node(node)
        version = opset_of(node, self._opset)
        checked = max(version, _CHECKED_AT.get(node.op_type, 0))
        self._context.opset_imports = dict.fromkeys(STANDARD, checked)
        checker.check_node(_without_tensors(node), self._context)
        function = TABLE[node.op_type]
        inputs = [self._value(name) if name else None for name in node.input]
        attributes = {each.name: self._attribute(each) for each in node.attribute}
        if "node" in inspect.signature(function).parameters:
            attributes["node"] = Node(self._terms, version, len(node.output))
        decoder = self._decoder
        made = function(*(decoder.operands(node.op_type, inputs) if decoder else inputs), **attributes)
        results = [made] if isinstance(made, Term) else list(made)
        return [decoder.result(node.op_type, each) for each in results] if decoder else results

    def _branch(self, node: onnx.NodeProto) -> list[Term]:
        """An If is no control flow if shapes and constants decide it."""
        (condition,) = map(self._value, node.input)
        if not condition.is_static:
            raise ValueError(f"its condition depends on an input's values. {support.CONTROL_FLOW}")
        branch = helper.get_node_attr_value(
            node, "then_branch" if condition.known().item() else "else_branch"
        )
        names = [each.name for each in branch.output]
        support.check_operators(self._file, nodes := in_order(branch, names))
        self.run(nodes)
        return [self._value(name) for name in names]

    def _value(self, name: str) -> Term:
        if name not in self._named:
            if name not in self._tensors:
                raise ValueError(self._why_missing(name))
            self._named[name] = self._tensor(self._tensors[name], name)
        return self._named[name]

    def _why_missing(self, name: str) -> str:
        for node in self._file.model.graph.node:
            if name in node.output and node.output[0] in self._named:
                maker = f"the {node.op_type} node {support.label(node)!r}"
                return f"it needs {name}, and that output of {maker} is not supported"
        return f"it needs {name}, which no node makes"

    def _tensor(self, tensor: onnx.TensorProto, name: str | None) -> Term:
        """Floats are weights, which are known by their digests. Single numbers and masks are constants."""
        type = type_of(tensor.data_type)
        if name in self._unread:
            return self._terms.leaf("tensor", name, tuple(tensor.dims), type)
        array = self._file.array(tensor)
        if name is None or "float" not in type or array.size <= 1 or _is_mask(array):
            return self._terms.constant(array.astype(type), name if array.size > 1 else None)
        self.digests[name] = digest(array)
        return self._terms.leaf("tensor", name, array.shape, type)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self._tensor(value, None)
        return value.decode() if isinstance(value, bytes) else value


def _is_mask(tensor: Array) -> bool:
    """Whether it has only zeros and ones, or a value past FP16's range, which the compiler must see."""
    low, high = float(tensor.min()), float(tensor.max())
    is_binary = (low, high) == (0, 1) and bool(((tensor == 0) | (tensor == 1)).all())
    return is_binary or max(high, -low) >= LARGEST_FP16


def _without_tensors(node: onnx.NodeProto) -> onnx.NodeProto:
    """ONNX's checker would look for a tensor's external data."""
    attributes = [each for each in node.attribute if not each.HasField("t")]
    return onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output, attribute=attributes)
