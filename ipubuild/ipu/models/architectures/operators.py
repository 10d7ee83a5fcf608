"""A small graph that uses every operator. With the recipe beside its rule, it builds every kernel."""

import numpy as np

from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph.builder import GraphBuilder, Value
from ipubuild.ipu.compiler.graph.ir import Apply, Graph

_TOKENS, _WIDTH = 24, 64
_SIGNED = np.array([[-0.5, 0], [0.5, 1]])


def graph() -> Graph:
    b = GraphBuilder()
    ids = b.input("ids", (2, _TOKENS), integer=True)
    x = b.embedding("tokens", b.parameter("table", (50, _WIDTH)), ids)
    outputs = [*_attentions(b, x), *_rows(b, x), *_comparisons(b, x), _image(b)]
    outputs.append(b.window("window", b.slice("newest", x, 1, 0, 1), axis=1, size=4))
    used = {node.op for node in b.finish(*outputs).operations() if isinstance(node, Apply)}
    # Every other operator, and so any new one, gets numbers of both signs, unless it has a pole among those.
    positive = b.add("positive", b.sigmoid("fraction", x), 0.5)
    for op in sorted({*ops.names()} - used):
        count = ops.operator_class(op).least_operands()
        with np.errstate(all="ignore"):
            tried = ops.operator(op, {}).result([_SIGNED] * count, lambda _, x, y: x @ y)
        source = x if np.isfinite(tried).all() else positive
        operands = [b.slice(f"each.{op}.{index}", source, 1, index, index + 8) for index in range(count)]
        outputs.append(b.apply(op, f"each.{op}", *operands))
    return b.finish(*outputs)


def _attentions(b: GraphBuilder, x: Value) -> list[Value]:
    q = b.gemm("q", x, b.parameter("q.weight", (_WIDTH, _WIDTH)))
    k = b.matmul("k", x, b.parameter("k.weight", (_WIDTH, _WIDTH // 2)), fp16=True)
    mask, padding = b.input("mask", (_TOKENS, _TOKENS)), b.input("padding", (2, _TOKENS), integer=True)
    joined = b.gemm("kv", x, b.parameter("kv.weight", (2 * _WIDTH, _WIDTH)), fp16=True)
    joined = b.add("kv.add", joined, b.parameter("kv.bias", (2 * _WIDTH,)))
    keys, values = b.slice("kv.0", joined, -1, 0, _WIDTH), b.slice("kv.1", joined, -1, _WIDTH, 2 * _WIDTH)
    return [
        b.attention("projected", x, keys, values, heads=2),
        b.attention("plain", q, x, x, heads=2),
        b.attention("narrow", q, x, x, heads=2),
        b.attention(
            "masked", q, k, k, heads=4, kv_heads=2, causal=True, scale=0.2, mask=mask, padding=padding
        ),
    ]


def _rows(b: GraphBuilder, x: Value) -> list[Value]:
    gain, bias = b.parameter("gain", (_WIDTH,)), b.parameter("bias", (_WIDTH,))
    normed = b.layernorm("layernorm", x, gain, bias)
    summaries = [b.sum("sum", normed, 1), b.mean("mean", x, 1), b.max("highest", x, 1)]
    peaks = b.broadcast("peaks", b.max("peak", x, -1, keepdims=True), x.shape)
    squares = b.mean("mean_square", b.multiply("square", x, x), -1)
    return [
        b.gelu("exact", b.add("biased", normed, bias), exact=True),
        b.rmsnorm("rmsnorm", x, gain),
        b.layernorm("norm_in_parts", x, gain, bias),
        b.softmax("softmax", x),
        b.softmax("in_parts", x),
        b.reshape("summaries", b.concat("joined", summaries, 1), (2, 3, _WIDTH)),
        b.take("picked", b.slice("odd", peaks, 2, 1, _WIDTH, 2), axis=1, indices=[3, -1, 0]),
        b.transpose("squares", squares, (1, 0)),
    ]


def _comparisons(b: GraphBuilder, x: Value) -> list[Value]:
    """Rounding keeps a number's sign, so it cannot turn these."""
    return [b.less("negative", x, 0), b.equal("kept", b.relu("rectified", x), x)]


def _image(b: GraphBuilder) -> Value:
    x = b.pad("padded", b.input("image", (2, 3, 9, 9)), (0, 0, 1, 1), mode="reflect")
    weight, bias = b.parameter("conv.weight", (16, 3, 3, 3)), b.parameter("conv.bias", (16,))
    x = b.conv("conv", x, weight, bias, fp16=True)
    return b.average_pool("average_pool", b.max_pool("max_pool", b.relu("relu", x), 3, stride=2), 2)
