"""Scaled dot-product attention of `q[B, Tq, W]` over `k` and `v[B, Tk, ...]`, each split into heads."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip.formats import LARGEST_FP16
from ipubuild.ipu.compiler.ops._base import Array, Multiply, Operator, Purpose, broadcast, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Attention(Operator):
    """After q, k and v come the operands that `masks` names. A query that sees no key gives zeros.

    A `mask` hides a key from -65504 down. An `addend` is a mask in FP32, where only minus infinity does.
    """

    heads: int
    kv_heads: int | None = None
    scale: float | None = None
    causal: bool = False
    masks: tuple[Literal["mask", "addend", "padding"], ...] = ()
    multiplies = True

    @property
    def purposes(self) -> Sequence[Purpose]:
        return "value", "value", "value", *self.masks

    def scaled(self) -> Sequence[str]:
        return "/qk", "/pv"

    def shape(self, q: Shape, k: Shape, v: Shape, *masks: Shape) -> Shape:
        require(len(q) == len(k) == len(v) == 3, "q, k and v must be [batch, tokens, width]")
        require(q[0] == k[0] and k[:2] == v[:2], "they differ in their batch, or k and v in their tokens")
        heads, shared = self.heads, self._shared
        require(heads > 0 and q[2] % heads == 0, f"the width of q does not divide into {heads} heads")
        require(shared > 0 and heads % shared == 0, f"{heads} heads cannot share {shared} kv_heads")
        width = q[2] // heads * shared
        require(k[2] == width, f"k must be {width} wide, for {shared} kv_heads")
        require(v[2] % shared == 0, f"the width of v does not divide into {shared} heads")
        require(self.scale is None or 0 < self.scale < math.inf, "the scale must be above zero")
        require(
            len(masks) == len(set(self.masks)) == len(self.masks), "`masks` must name each further operand"
        )
        require(not {"mask", "addend"} <= {*self.masks}, "it takes a mask or an addend, not both")
        for kind, shape in zip(self.masks, masks, strict=True):
            whole = k[:2] if kind == "padding" else (q[0], heads, q[1], k[1])
            fits = all(size in (1, most) for size, most in zip(shape[::-1], whole[::-1], strict=False))
            require(fits and broadcast(shape, whole) == whole, f"the {kind} must broadcast to {list(whole)}")
        return (*q[:2], v[2] // shared * heads)

    def macs(self, q: Shape, k: Shape, v: Shape, *masks: Shape) -> int:
        return (math.prod(q) + math.prod(self.shape(q, k, v, *masks))) * k[1]

    def evaluate(self, q: Array, k: Array, v: Array, *masks: Array, multiply: Multiply) -> Any:
        q = q.reshape(*q.shape[:2], self.heads, -1).swapaxes(1, 2)
        k, v = (x.reshape(*x.shape[:2], self._shared, -1).swapaxes(1, 2) for x in (k, v))
        k, v = (x.repeat(self.heads // self._shared, axis=1) for x in (k, v))
        scores = multiply("/qk", q, k.swapaxes(2, 3)) * (self.scale or q.shape[-1] ** -0.5)
        seen: Any = np.tri(*scores.shape[2:], dtype=bool) if self.causal else True
        for kind, mask in zip(self.masks, masks, strict=True):
            if kind != "padding":
                scores, seen = scores + mask, seen & ~(mask <= (-LARGEST_FP16 if kind == "mask" else -np.inf))
            else:
                seen = seen & (mask != 0).reshape(-1, 1, 1, mask.shape[-1])
        scores -= scores.max(axis=-1, keepdims=True, where=seen, initial=-np.inf)
        weights = np.exp(scores, where=seen, out=scores)  # In place, as these are a model's largest arrays.
        np.copyto(weights, 0, where=np.logical_not(seen))
        weights /= np.maximum(weights.sum(axis=-1, keepdims=True), 1)  # Less only if no key is seen.
        mixed = multiply("/pv", weights, v).swapaxes(1, 2)
        return mixed.reshape(*mixed.shape[:2], -1)

    def lower(self, work: Lowering, q: Operand, k: Operand, v: Operand, *masks: Operand) -> Operand:
        (batch, queries, width), keys = q.shape, k.shape[1]
        named = dict(zip(self.masks, masks, strict=True))
        mask, padding = named.get("mask") or named.get("addend"), named.get("padding")
        if mask:
            if "mask" in named and (mask.is_weight or mask.precision == "fp32"):  # FP16 can then hold it.
                mask = work.apply("mask", "maximum", mask, work.constant("lowest", -LARGEST_FP16))
            mask = self._for_each_head(mask, batch, (1, *mask.shape)[-2], keys)
        if padding:
            padding = padding.reshaped(math.prod(padding.shape[:-1]), 1, 1, padding.shape[-1])
            padding = self._for_each_head(padding, batch, 1, keys)
        q, k = self._split(q.in_rows_along(2), self.heads), self._split(k.in_rows_along(2), self._shared)
        is_turned = v.row_axis == 1 and v.shape[1] % 16 == 0  # The second product can take it as it is.
        v = self._split(v if is_turned else v.in_rows_along(2), self._shared)
        scale = self.scale or 1 / math.sqrt(width // self.heads)
        mixed = work.attention(q, k, v, scale, self.causal, mask, padding)
        by_token = mixed.reshaped(batch, self.heads, *mixed.shape[1:]).transposed(0, 2, 1, 3)
        return by_token.reshaped(batch, queries, self.heads * mixed.shape[2])

    @property
    def _shared(self) -> int:
        return self.heads if self.kv_heads is None else self.kv_heads

    def _split(self, x: Operand, heads: int) -> Operand:
        (batch, tokens, width), copies = x.shape, self.heads // heads
        x = x.reshaped(batch, tokens, heads, 1, width // heads).transposed(0, 2, 3, 1, 4)
        x = x.broadcast(batch, heads, copies, tokens, width // heads)
        return x.reshaped(batch * self.heads, tokens, width // heads)

    def _for_each_head(self, x: Operand, batch: int, rows: int, keys: int) -> Operand:
        repeated = x.in_rows_along(-1).broadcast(batch, self.heads, rows, keys)
        return repeated.reshaped(batch * self.heads, rows, keys)
