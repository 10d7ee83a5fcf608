"""Matrix products, norms, softmax and attention."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ipubuild.ipu.compiler.ops._base import axis_of, require
from ipubuild.ipu.models.onnx import arrays
from ipubuild.ipu.models.onnx.arrays import concat, move_axis, reshape, select, sliced
from ipubuild.ipu.models.onnx.operators.node import Node
from ipubuild.ipu.models.onnx.patterns import normalised, recognised
from ipubuild.ipu.models.onnx.terms import Term


def _matmul(x: Term, y: Term) -> Term:
    """With nothing to sum, as for the angles of timesteps, it is a multiple, and so may be in FP32."""
    left, right = arrays.with_rank(x, 2), y if y.rank > 1 else reshape(y, (y.size, 1))
    product = left * right if left.shape[-1] == right.shape[-2] == 1 else left.apply("matmul", right)
    return reshape(product, arrays.without(product.shape, [-2] * (x.rank == 1) + [-1] * (y.rank == 1)))


def _gemm(
    a: Term,
    b: Term,
    c: Term | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Term:
    require(a.is_float or alpha == beta == 1, "it scales integers")
    a, b = (move_axis(x, -1, -2) if turned else x for x, turned in ((a, transA and a.rank > 1), (b, transB)))
    product = _matmul(a, b * alpha) if b.is_static else _matmul(a, b) * alpha
    return product + c * beta if c and beta else product


def _along_rows(function: Callable[[Term, int], Term]) -> Callable[..., Term]:
    """Before opset 13, such an operator spans all the axes from `axis` on."""

    def along(x: Term, axis: int | None = None, *, node: Node) -> Term:
        if node.opset >= 13:
            return function(x, axis_of(x.shape, -1 if axis is None else axis))
        axis = axis_of(x.shape, 1 if axis is None else axis)
        return reshape(function(reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), axis), x.shape)

    return along


def _log_softmax(x: Term, axis: int) -> Term:
    lowered = x - arrays.reduce("max", x, [axis])
    return lowered - arrays.reduce("sum", lowered.apply("exp"), [axis]).apply("log")


def _layernorm(
    x: Term, gain: Term, bias: Term | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Term]:
    axes = range(axis_of(x.shape, axis), x.rank)
    scaled = recognised(normalised("layernorm", x, axes, epsilon) * gain)
    mean = arrays.reduce("mean", x, axes)
    variance = arrays.reduce("mean", (x - mean) * (x - mean), axes)
    return [scaled + bias if bias else scaled, mean, (variance + epsilon).apply("sqrt").apply("reciprocal")]


def _rmsnorm(x: Term, gain: Term, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Term:
    return normalised("rmsnorm", x, range(axis_of(x.shape, axis), x.rank), epsilon) * gain


def _batchnorm(
    x: Term, *vectors: Term, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0, node: Node
) -> Term:
    require(not training_mode and node.outputs == 1, "it is in training mode; export the model for inference")
    gain, bias, mean, variance = (_by_channel(each, x) for each in vectors)
    # To fold the mean into the bias would lose digits where it is large.
    return (x - mean) * (gain / (variance + epsilon).apply("sqrt")) + bias


def _groupnorm(
    x: Term, gain: Term, bias: Term, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Term:
    """Before opset 21, the gain and the bias have an element for each group."""
    require(
        num_groups > 0 and x.shape[1] % num_groups == 0, f"{x.shape[1]} channels make no {num_groups} groups"
    )
    groups = reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    plain = reshape(
        normalised("layernorm", groups, [2], epsilon),
        (x.shape[0], gain.size, x.size // x.shape[0] // gain.size),
    )
    return reshape(plain * _by_channel(gain, plain) + _by_channel(bias, plain), x.shape)


def _lp_norm(x: Term, axis: int = -1, p: int = 2) -> Term:
    """A vector of zeros stays so."""
    require(p in (1, 2), f"p is {p}, and must be 1 or 2")
    size = arrays.reduce("sum", x * x if p == 2 else arrays.absolute(x), [axis])
    return x / select(size.apply("equal", 0), x.like(1), size.apply("sqrt") if p == 2 else size)


def _by_channel(vector: Term, x: Term) -> Term:
    return reshape(vector, (vector.size, *[1] * (x.rank - 2)))


def _by_head(x: Term, heads: int) -> Term:
    return x if x.rank == 4 else arrays.by_head(x, heads)


def _as_given(x: Term, given: Term) -> Term:
    return x if given.rank == 4 else arrays.by_token(x)


def _repeated(x: Term, heads: int) -> Term:
    batch, own, *rest = x.shape
    copies = arrays.broadcast(reshape(x, (batch, own, 1, *rest)), (batch, own, heads // own, *rest))
    return reshape(copies, (batch, heads, *rest))


def _attention(
    query: Term,
    k: Term,
    v: Term,
    mask: Term | None = None,
    past_k: Term | None = None,
    past_v: Term | None = None,
    lengths: Term | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
    node: Node,
) -> list[Term]:
    """It is written out, and then recognised as any other attention is."""
    q, k, v = _by_head(query, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    k, v = (concat([past, x], 2) if past else x for past, x in ((past_k, k), (past_v, v)))
    (_, heads, queries, depth), keys = q.shape, k.shape[2]
    scale = depth**-0.5 if scale is None else scale
    raw = q.apply("matmul", move_axis(_repeated(k, heads), -1, -2)) * scale
    scores = capped = (raw / softcap).apply("tanh") * softcap if softcap > 0 else raw
    if mask:
        mask = select(mask, q.like(0), -np.inf) if mask.type == "bool" else arrays.cast(mask, q.type)
        if mask.rank and (
            node.opset > 23 or mask.shape[-1] > 1
        ):  # Opset 23 broadcasts it, and later ones pad.
            mask = concat(
                [mask, arrays.broadcast(q.like(-np.inf), (*mask.shape[:-1], keys - mask.shape[-1]))], -1
            )
        scores += mask
    key, position = q.terms.arange(0, keys), reshape(q.terms.arange(0, queries), (queries, 1))
    lengths = lengths and reshape(lengths, (lengths.size, 1, 1, 1))
    position += lengths - queries if lengths else past_k.shape[2] if past_k else 0
    right = 0 if is_causal else right_window_size
    hidden = [~key.apply("less", lengths)] if lengths else []
    hidden += [(position + right).apply("less", key)] if right >= 0 else []
    hidden += [key.apply("less", position - left_window_size)] if left_window_size >= 0 else []
    for each in hidden:
        scores += select(each, q.like(-np.inf), 0)
    weights = scores.apply("softmax", axis=3)
    weights = select(~weights.apply("equal", weights), q.like(0), weights)
    mixed = recognised(weights.apply("matmul", _repeated(v, heads)))
    return [_as_given(mixed, query), k, v, [raw, capped, scores, weights][qk_matmul_output_mode]]


def _rotary(
    given: Term,
    cos: Term,
    sin: Term,
    positions: Term | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Term:
    x = _by_head(given, num_heads)
    width = rotary_embedding_dim or x.shape[3]
    cos, sin = (arrays.gather(table, positions, 0) if positions else table for table in (cos, sin))
    cos, sin = (reshape(each, (each.shape[0], 1, *each.shape[1:])) for each in (cos, sin))
    turned, kept = range(width), range(width, x.shape[3])
    halves = (turned[::2], turned[1::2]) if interleaved else (turned[: width // 2], turned[width // 2 :])
    real, imaginary = (sliced(x, 3, half) for half in halves)
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos, sliced(x, 3, kept)]
    order = np.argsort([*halves[0], *halves[1], *kept])
    return _as_given(arrays.gather(concat(parts, 3), x.terms.constant(order), 3), given)


TABLE: dict[str, Callable[..., Any]] = {
    "Attention": _attention,
    "BatchNormalization": _batchnorm,
    "Gemm": _gemm,
    "GroupNormalization": _groupnorm,
    "InstanceNormalization": lambda x, gain, bias, epsilon=1e-5: _groupnorm(
        x, gain, bias, x.shape[1], epsilon
    ),
    "LayerNormalization": _layernorm,
    "LogSoftmax": _along_rows(_log_softmax),
    "LpNormalization": _lp_norm,
    "MatMul": _matmul,
    "RMSNormalization": _rmsnorm,
    "RotaryEmbedding": _rotary,
    "Softmax": _along_rows(lambda x, axis: x.apply("softmax", axis=axis)),
}
