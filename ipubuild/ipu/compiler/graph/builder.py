"""The Python API for writing a graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph.nodes import Nodes, Value

__all__ = ["GraphBuilder", "Value"]

Sizes = int | Sequence[int]  # One for all the axes, or one for each.
Padding = int | Sequence[int | Sequence[int]]  # Likewise, and an axis may have a pair: before and after.


class GraphBuilder(Nodes):
    """Collects operations. Each takes the name by which recipes, scales and errors will know it.

    An operator with no method here, such as `relu` or `multiply`, is called in the same way.
    """

    def __getattr__(self, op: str) -> Callable[..., Value]:
        try:
            ops.operator_class(op)
        except BuildError as error:
            raise AttributeError(str(error)) from None
        return partial(self.apply, op)

    def gemm(self, name: str, x: Value, weight: Value, *, fp16: bool = False) -> Value:
        """`x[..., K]` times the transpose of `weight[C, K]`. `fp16` keeps it out of FP8 in an FP8 build."""
        return self.apply("gemm", name, x, weight, fp16=bool(fp16))

    def add(self, name: str, x: Value | float, y: Value | float) -> Value:
        return self.apply("add", name, x, y)

    def gelu(self, name: str, x: Value, *, exact: bool = False) -> Value:
        return self.apply("gelu", name, x, exact=bool(exact))

    def layernorm(self, name: str, x: Value, gain: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
        return self.apply("layernorm", name, x, gain, bias, epsilon=float(epsilon))

    def softmax(self, name: str, x: Value, axis: int = -1) -> Value:
        return self.apply("softmax", name, x, axis=axis)

    def sum(self, name: str, x: Value, axes: Sizes | None = None, *, keepdims: bool = False) -> Value:
        return self.apply("sum", name, x, axes=_axes(x, axes), keepdims=keepdims)

    def mean(self, name: str, x: Value, axes: Sizes | None = None, *, keepdims: bool = False) -> Value:
        return self.apply("mean", name, x, axes=_axes(x, axes), keepdims=keepdims)

    def max(self, name: str, x: Value, axes: Sizes | None = None, *, keepdims: bool = False) -> Value:
        return self.apply("max", name, x, axes=_axes(x, axes), keepdims=keepdims)

    def attention(
        self,
        name: str,
        q: Value,
        k: Value,
        v: Value,
        *,
        heads: int,
        kv_heads: int | None = None,
        scale: float | None = None,
        causal: bool = False,
        mask: Value | None = None,
        padding: Value | None = None,
    ) -> Value:
        """Scaled dot-product attention of `q[B, Tq, W]` over `k, v[B, Tk, W x kv_heads / heads]`.

        `mask` is added to the scores `[B, heads, Tq, Tk]`. `padding[B, Tk]` hides the keys where it is zero.
        """
        masks = {kind: value for kind, value in (("mask", mask), ("padding", padding)) if value is not None}
        settings = {"heads": heads, "kv_heads": kv_heads, "scale": scale, "causal": causal}
        return self.apply("attention", name, q, k, v, *masks.values(), masks=list(masks), **settings)

    def conv(
        self,
        name: str,
        x: Value,
        weight: Value,
        bias: Value | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        fp16: bool = False,
    ) -> Value:
        """`x[B, C, L]` or `x[B, C, H, W]`, with `weight[outputs, C / groups, ...]`."""
        operands = [x, weight] if bias is None else [x, weight, bias]
        sliding = _sliding(x, padding, stride=stride, dilation=dilation)
        return self.apply("conv", name, *operands, groups=groups, fp16=fp16, **sliding)

    def max_pool(
        self,
        name: str,
        x: Value,
        window: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
    ) -> Value:
        """By default the stride is the window."""
        sliding = _sliding(
            x, padding, window=window, stride=window if stride is None else stride, dilation=dilation
        )
        return self.apply("max_pool", name, x, **sliding)

    def average_pool(
        self,
        name: str,
        x: Value,
        window: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        count_padding: bool = True,
    ) -> Value:
        sliding = _sliding(
            x, padding, window=window, stride=window if stride is None else stride, dilation=dilation
        )
        return self.apply("average_pool", name, x, count_padding=count_padding, **sliding)

    def reshape(self, name: str, x: Value, shape: Sequence[int]) -> Value:
        return self.apply("reshape", name, x, to=_each(shape, 1))

    def broadcast(self, name: str, x: Value, shape: Sequence[int]) -> Value:
        return self.apply("broadcast", name, x, to=_each(shape, 1))

    def slice(self, name: str, x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        """The elements at `range(start, stop, step)`."""
        return self.apply("slice", name, x, axis=_counted(x, axis), start=start, stop=stop, step=step)

    def transpose(self, name: str, x: Value, axes: Sequence[int]) -> Value:
        return self.apply("transpose", name, x, axes=[_counted(x, axis) for axis in axes])

    def concat(self, name: str, parts: Sequence[Value], axis: int) -> Value:
        parts = _each(parts, 1)
        return self.apply("concat", name, *parts, axis=_counted(parts[0], axis) if parts else axis)

    def pad(
        self,
        name: str,
        x: Value,
        widths: Padding,
        *,
        mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
        value: float = 0.0,
    ) -> Value:
        return self.apply("pad", name, x, widths=_pairs(widths, _rank(x)), mode=mode, value=value)


def _rank(x: Value) -> int:
    return len(x.shape) if isinstance(x, Value) else 1


def _counted(x: Value, axis: int) -> int:
    """From the front. One that is not an axis is left for the operator to refuse."""
    return axis + _rank(x) if axis in range(-_rank(x), 0) else axis


def _each(sizes: Any, count: int) -> list[Any]:
    return list(sizes) if np.iterable(sizes) and not isinstance(sizes, str) else [sizes] * count


def _pairs(padding: Padding, count: int) -> list[list[int]]:
    return [_each(pair, 2) for pair in _each(padding, count)]


def _axes(x: Value, axes: Sizes | None) -> list[int]:
    return list(range(_rank(x))) if axes is None else _each(axes, 1)


def _sliding(x: Value, padding: Padding, **sizes: Sizes) -> dict[str, Any]:
    axes = _rank(x) - 2
    return {name: _each(each, axes) for name, each in sizes.items()} | {"padding": _pairs(padding, axes)}
