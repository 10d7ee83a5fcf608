"""Gives a file, as converters leave it, one plain form: no functions or sparse tensors, and sorted nodes."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx
from attrs import evolve
from onnx import inliner, numpy_helper

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.ipu.models.onnx.file import STANDARD, File, branches, graphs, opset

MAX_NODES = 50_000
MAX_DENSE = 1 << 29  # Values in all the sparse tensors, with their zeros.
_OPSET = "ipubuild.opset"  # The metadata of a node that comes from a function.


def tidied(file: File) -> File:
    """With its functions written out, its tensors dense, and no name used in two branches. `file` is kept."""
    _check_size(file.model)
    every = [*graphs(file.model.graph)]
    if not (file.model.functions or every[1:] or any(_sparse(every[0]))):
        return file
    model = onnx.ModelProto()
    model.CopyFrom(file.model)
    with prefixed("its functions cannot be inlined", (RuntimeError, onnx.checker.ValidationError)):
        model = _inlined(model)
    _make_dense(file := evolve(file, model=model))
    for number, branch in enumerate([*graphs(model.graph)][1:]):
        _rename(branch, f"/branch{number}")
    return file


def opset_of(node: onnx.NodeProto, default: int) -> int:
    return next((int(each.value) for each in node.metadata_props if each.key == _OPSET), default)


def in_order(graph: onnx.GraphProto, outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, each after those that it reads, and otherwise as the file has them."""
    nodes = list(graph.node)
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    needs: dict[int, set[int]] = {}
    readers: dict[int, list[int]] = {}
    waiting = [makers[name] for name in outputs if name in makers]
    while waiting:
        if (at := waiting.pop()) not in needs:
            needs[at] = {makers[name] for name in _reads(nodes[at]) if name in makers}
            waiting += needs[at]
            for maker in needs[at]:
                readers.setdefault(maker, []).append(at)
    ready, ordered = sorted(at for at in needs if not needs[at]), []
    while ready:
        ordered.append(nodes[at := heapq.heappop(ready)])
        for reader in readers.get(at, ()):
            needs[reader].remove(at)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if stuck := [at for at in needs if needs[at]]:
        raise BuildError(f"its nodes form a cycle, which {nodes[min(stuck)].output[0]} depends on")
    return ordered


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A branch may read any name from outside it."""
    yield from node.input
    for branch in branches(node):
        yield from (each.name for each in branch.output)
        yield from (name for inner in branch.node for name in _reads(inner))


def _within(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for branch in branches(node):
            yield from _within(branch.node)


def _called(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _functions(model: onnx.ModelProto) -> dict[tuple[str, str, str], onnx.FunctionProto]:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def _check_size(model: onnx.ModelProto) -> None:
    """Counts the nodes as they will be when the model's own functions are inlined."""
    functions, waiting, count = _functions(model), [model.graph.node], 0
    while waiting and count <= MAX_NODES:
        count += len(nodes := [*_within(waiting.pop())])
        waiting += [functions[key].node for key in map(_called, nodes) if key in functions]
    if count > MAX_NODES:
        raise BuildError(f"it has more than the limit of {MAX_NODES:,} nodes")


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's inliner skips a function of another opset, and forgets the defaults of attributes."""
    version = opset(model)
    for function in model.functions:
        for imported in (each for each in function.opset_import if each.domain in STANDARD):
            for node in _within(function.node):
                node.metadata_props.add(key=_OPSET, value=str(imported.version))
            imported.version = version
    while True:
        functions = _functions(model)
        calls = [
            (node, functions[key])
            for node in _within(model.graph.node)
            if (key := _called(node)) in functions
        ]
        if not calls:
            return model
        for node, function in calls:
            given = {each.name for each in node.attribute}
            node.attribute.extend(each for each in function.attribute_proto if each.name not in given)
        # A call inside a function waits until it is known which attributes its caller passes on.
        inner = {_called(node) for node in _reachable([function for _, function in calls], functions)}
        waiting = [key[:2] for key, each in functions.items() if key in inner and each.attribute_proto]
        before, model = len(functions), inliner.inline_selected_functions(model, waiting, exclude=True)
        if len(model.functions) == before:
            raise BuildError("its functions cannot be inlined; export it without them")


def _reachable(
    called: list[onnx.FunctionProto], functions: dict[tuple[str, str, str], onnx.FunctionProto]
) -> Iterator[onnx.NodeProto]:
    while called:
        for node in _within(called.pop().node):
            yield node
            called += [functions[_called(node)]] if _called(node) in functions else []


def _sparse(graph: onnx.GraphProto) -> Iterator[onnx.SparseTensorProto]:
    yield from graph.sparse_initializer
    yield from (
        each.sparse_tensor for node in graph.node for each in node.attribute if each.HasField("sparse_tensor")
    )


def _make_dense(file: File) -> None:
    every = [*graphs(file.model.graph)]
    if sum(math.prod(each.dims) for graph in every for each in _sparse(graph)) > MAX_DENSE:
        raise BuildError(f"its sparse tensors stand for more than the limit of {MAX_DENSE:,} values")

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        values, indices, name = file.array(sparse.values), file.array(sparse.indices), sparse.values.name
        with prefixed(f"the sparse tensor {name} is damaged", (ValueError, IndexError, TypeError)):
            array = np.zeros(tuple(sparse.dims), values.dtype)
            array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, array.shape)] = (
                values
            )
        return numpy_helper.from_array(array, name)

    for graph in every:
        graph.initializer.extend(map(dense, graph.sparse_initializer))
        del graph.sparse_initializer[:]
        for each in (
            each for node in graph.node for each in node.attribute if each.HasField("sparse_tensor")
        ):
            each.CopyFrom(onnx.helper.make_attribute("value", dense(each.sparse_tensor)))


def _rename(branch: onnx.GraphProto, suffix: str) -> None:
    """Adds a suffix to the names that the branch itself defines."""
    own = {each.name for each in branch.initializer} | {
        name for node in branch.node for name in node.output if name
    }
    for graph in graphs(branch):
        for each in *graph.initializer, *graph.output:
            each.name += suffix * (each.name in own)
        for names in (names for node in graph.node for names in (node.input, node.output)):
            names[:] = [name + suffix * (name in own) for name in names]
