"""Replacements for the operators that ONNX's evaluator gets wrong. Their arithmetic is their own."""

import math
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from ipubuild.ipu.models.onnx.tidying import opset_of
from ipubuild.ipu.package.steps import Array


class LogSoftmax(OpRun):
    """Before opset 13 it spans all the axes from `axis` on. The evaluator knows only the later meaning."""

    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        is_old = opset_of(self.onnx_node, self.run_params["opsets"][""]) < 13
        axis = next((each.i for each in self.onnx_node.attribute), 1 if is_old else -1)
        axes = tuple(range(x.ndim)[axis:]) if is_old else axis
        x = x - x.max(axes, keepdims=True)
        return (x - np.log(np.exp(x).sum(axes, keepdims=True)),)


class Softmax(LogSoftmax):
    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        return (np.exp(super()._run(x)[0]),)


class BatchNormalization(OpRun):
    """Before opset 14, the evaluator takes it to be in training mode."""

    def _run(self, x: Array, *vectors: Array, epsilon: float, **_: Any) -> tuple[Array]:
        gain, bias, mean, variance = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in vectors)
        return (((x - mean) / np.sqrt(variance + epsilon) * gain + bias).astype(x.dtype),)


class MaxPool(OpRun):
    """The evaluator misplaces the padding when the stride is 1. Its indices are never a package's output."""

    def _run(self, x: Array, **given: Any) -> tuple[Array, ...]:
        return (_pooled(x, np.max, False, given),) * len(self.onnx_node.output)


class AveragePool(OpRun):
    """The evaluator miscounts the windows that overhang the padding."""

    def _run(self, x: Array, **given: Any) -> tuple[Array]:
        return (_pooled(x, np.sum, bool(given["count_include_pad"]), given),)


def _pooled(x: Array, reduce: Any, counts_padding: bool, given: dict[str, Any]) -> Array:
    """One axis at a time, and one window at a time."""
    axes, mode = x.ndim - 2, given["auto_pad"]
    strides, dilations = (given.get(name) or [1] * axes for name in ("strides", "dilations"))
    for axis, (taps, stride, apart) in enumerate(zip(given["kernel_shape"], strides, dilations, strict=True)):
        size, span = x.shape[2 + axis], (taps - 1) * apart + 1
        before, after = given["pads"][axis::axes] if given["pads"] and mode == "NOTSET" else (0, 0)
        if mode.startswith("SAME"):
            total = max(0, (math.ceil(size / stride) - 1) * stride + span - size)
            before = (total + (mode == "SAME_LOWER")) // 2
            after = total - before
        overhang = stride - 1 if given["ceil_mode"] and mode == "NOTSET" else 0
        windows = []
        for start in range(-before, min(size, size + after - span + overhang + 1), stride):
            covered = range(start, min(start + span, size + after), apart)
            inside = [at for at in covered if 0 <= at < size]
            count = 1 if reduce is np.max else len(covered if counts_padding else inside)
            windows.append(reduce(x.take(inside, 2 + axis), 2 + axis) / count)
        x = np.stack(windows, 2 + axis)
    return x


# The evaluator knows each by the name of its class.
OPERATORS: list[type[OpRun]] = [AveragePool, BatchNormalization, LogSoftmax, MaxPool, Softmax]
