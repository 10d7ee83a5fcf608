"""What a graph means: an FP32 evaluation in numpy that shares no code with lowering or the kernels."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from attrs import define, field
from numpy.typing import NDArray

from ipubuild.core.errors import prefixed
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.inputs import operator_of
from ipubuild.ipu.compiler.ops._base import Operator
from ipubuild.ipu.compiler.ops.window import Window
from ipubuild.ipu.package import decoding, steps

Array = NDArray[np.float32]
Read = Callable[[ir.Tensor], NDArray[np.generic]]
Multiply = Callable[[str, Array, Array], Array]
Observe = Callable[[ir.Apply, Array], Array]
_Values = dict[str, list[Array]]  # One for each run, or one that all the runs share.
_TOGETHER = 32  # Runs whose values are in memory at once.


def _unchanged(node: ir.Apply, result: Array) -> Array:
    return result


def evaluate(
    graph: ir.Graph,
    read: Read,
    inputs: Mapping[str, Array],
    multiply: Multiply = lambda site, left, right: left @ right,
) -> dict[str, Array]:
    """The graph's outputs. `read` gives a tensor's selected rows. A decoder takes any number of tokens.

    Every matrix product goes through `multiply`, with the name that its FP8 scale has.
    """
    evaluator = Evaluator(graph, read, multiply)
    runs = decoding.runs(inputs, [each.name for each in graph.given()])
    groups = (runs[start : start + _TOGETHER] for start in range(0, len(runs), _TOGETHER))
    return decoding.joined([outputs for group in groups for outputs in evaluator.together(group)])


@define
class Evaluator:
    """Evaluates runs that follow one another, as a decoder's do. It keeps their state.

    Every operator's result goes through `observe`, which may replace it.
    """

    graph: ir.Graph
    read: Read
    multiply: Multiply
    observe: Observe = _unchanged
    _state: dict[tuple[str, int], Array] = field(factory=dict)
    _runs: int = 1

    def together(self, runs: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]]:
        """It takes each operator for all the runs before the next, so that it reads each weight once."""
        self._runs, known = len(runs), [steps.run(self.graph.host, inputs) for inputs in runs]
        values = {name: [np.asarray(each[name], np.float32) for each in known] for name in known[0]}
        results: _Values = {}
        for node in self.graph.nodes:
            if isinstance(node, ir.Repeat):
                results |= self._repeat(node, values)
            elif not isinstance(node, ir.Input):
                values[node.name] = self._operation(node, values, 0)
        results |= {name: values[value] for name, value in self.graph.final().items()}
        return [
            steps.finish(
                self.graph.ending, given, {name: each[run % len(each)] for name, each in results.items()}
            )
            for run, given in enumerate(known)
        ]

    def _repeat(self, loop: ir.Repeat, values: _Values) -> _Values:
        """It adds to `values`, and gives the loop's outputs."""
        results: _Values = {}
        values |= {carried.name: values[carried.initial] for carried in loop.carried}
        for iteration in range(loop.count):
            values |= {each.name: values[each.arrays[iteration]] for each in loop.inputs}
            for node in *loop.iterated, *loop.body:
                values[node.name] = self._operation(node, values, iteration)
            results |= {name: values[each.name] for each in loop.outputs if (name := each.arrays[iteration])}
            values |= {carried.name: values[carried.yielded] for carried in loop.carried}
        return results

    def _operation(self, node: ir.Operation, values: _Values, iteration: int) -> list[Array]:
        if isinstance(node, ir.Parameter):
            sources = node.sources[iteration % len(node.sources)]
            parts = [np.asarray(self.read(tensor), np.float32).ravel() for tensor in sources]
            return [(np.concatenate(parts) if parts[1:] else parts[0]).reshape(node.shape)]
        if isinstance(node, ir.Constant):
            with np.errstate(over="ignore"):
                return [np.frombuffer(node.data, "<f8").astype(np.float32).reshape(node.shape)]
        assert isinstance(node, ir.Apply)
        results = self._results(node, [values[name] for name in node.operands], iteration)
        return [self.observe(node, each) for each in results]

    def _results(self, node: ir.Apply, operands: list[list[Array]], iteration: int) -> Iterable[Array]:
        runs, (first, *others) = max(map(len, operands)), operands
        if isinstance(operator := operator_of(node), Window):
            key, results = (node.name, iteration), []
            for run in range(self._runs):
                self._state[key] = operator.evaluate(first[run % len(first)], self._state.get(key))
                results.append(self._state[key])
            return results
        if runs > 1 and node.op in ("gemm", "matmul") and [each.ndim for each in others[0]] == [2]:
            return _compute(node.name, operator, [np.stack(first), others[0][0]], self.multiply)
        return [
            _compute(node.name, operator, [each[run % len(each)] for each in operands], self.multiply)
            for run in range(runs)
        ]


def _compute(name: str, operator: Operator, operands: list[Array], multiply: Multiply) -> Array:
    with prefixed(name), np.errstate(all="ignore"):
        result = operator.result(operands, lambda suffix, x, y: multiply(name + suffix, x, y))
        return np.asarray(result, np.float32)
