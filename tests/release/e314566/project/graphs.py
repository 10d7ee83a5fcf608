import numpy as np

from ipubuild.graph import Graph, GraphBuilder, Tensor, Value


def mixer(width: int, layers: int, batch: int) -> Graph:
    """Calls every method twice: with positional arguments, and with keywords."""
    b = GraphBuilder()

    def dense(name: str, x: Value, columns: int) -> Value:
        return b.gemm(name, x, b.parameter(f"{name}.weight", (columns, x.shape[-1])))

    def layer(x: Value) -> list[Value]:
        halves = [
            Tensor("layers.{i}.top", (20, 32), (4, 20)),
            Tensor(name="layers.{i}.bottom", shape=(24, 32), rows=(0, 16)),
        ]
        mixed = b.gemm("mix", x, b.parameter("mix.weight", (32, 32), *halves))
        biased = b.add("mix.add", mixed, b.parameter("mix.bias", (32,), Tensor("layers.{i}.bias", (32,))))
        return [b.add(name="mix.residual", x=b.gelu("mix.gelu", biased), y=x)]

    def polish(x: Value) -> list[Value]:
        return [b.gelu(name="polish.gelu", x=x, exact=True)]

    x = b.input("x", (batch, 8, width))
    memory = b.input(name="memory", shape=(batch, 40, width))
    gain, bias = b.parameter("gain", (width,)), b.parameter(name="bias", shape=(width,))
    normed = b.layernorm("norm", x, gain, bias)
    recalled = b.layernorm(name="recall", x=memory, gain=gain, bias=bias, epsilon=0.25)
    q, k, v = dense("q", normed, 32), dense("k", recalled, 32), dense("v", recalled, 32)
    flash = b.attention("flash", q, k, v, heads=2)
    whole = b.attention(name="whole", q=q, k=k, v=v, heads=1)
    (mixed,) = b.repeat("layers", layers, [b.add("both", flash, whole)], layer)
    (polished,) = b.repeat(name="polish", count=2, carried=[mixed], body=polish)

    # One tile holds this operand whole, so that its cast is large enough to reuse its storage.
    joined = b.concat("joined", [x, polished], 2)
    tall = b.gelu("tall.gelu", b.broadcast("tall", joined, (48, 8, width + 32)))
    last = b.slice("last", dense("narrow", tall, 16), 0, 47, 48)

    head = b.gemm(name="head", x=polished, weight=b.parameter("head.weight", (6, 32)), fp16=True)
    head = b.gelu("head.gelu", b.add("head.add", head, b.parameter("head.bias", (6,))), exact=True)
    turned = b.transpose("turned", b.reshape("flat", head, (8, 6)), (1, 0))
    turned = b.transpose(name="back", x=b.reshape(name="cube", x=turned, shape=(2, 3, 8)), axes=(1, 0, 2))
    part = b.slice(name="part", x=turned, axis=0, start=1, stop=2)
    twice = b.broadcast(name="twice", x=part, shape=(2, 2, 8))
    return b.finish(last, b.concat(name="views", parts=[turned, twice], axis=0))


def variety() -> Graph:
    """Calls the methods, and passes the arguments, that `mixer` does not."""
    b = GraphBuilder()
    ids = b.input("ids", (1, 8), integer=True)
    x = b.embedding("tokens", b.parameter("table", (10, 32)), ids)
    x = b.rmsnorm("norm", x, b.parameter("gain", (32,)), epsilon=0.01)

    joined = b.add(
        "kv.add", b.gemm("kv", x, b.parameter("kv.weight", (32, 32))), b.parameter("kv.bias", (32,))
    )
    k, v = b.slice("k", joined, -1, 0, 16), b.slice("v", joined, -1, 16, 32)
    masks = {"mask": b.input("mask", (8, 8)), "padding": b.input(name="padding", shape=(1, 8), integer=True)}
    seen = b.attention("seen", x, k, v, heads=2, kv_heads=1, scale=0.2, causal=True, **masks)
    mixed = b.matmul("mix", seen, b.parameter("mix.weight", (32, 16)), fp16=True)

    share = b.add("share", b.sigmoid("sigmoid", mixed), 0.5)
    curved = b.log("log", b.sqrt("sqrt", b.reciprocal("reciprocal", b.power("power", share, 3))))
    curved = b.erf("erf", b.tanh("tanh", b.silu("silu", b.exp("exp", curved))))
    ramp = b.constant("ramp", np.linspace(-1, 1, 16))
    bounded = b.minimum("minimum", b.maximum("maximum", b.subtract("subtract", curved, ramp), -0.25), 1.5)
    scaled = b.divide("divide", b.multiply("multiply", bounded, b.constant(name="two", values=2)), 3)
    marks = b.input("marks", (8, 16), integer=True)
    chosen = b.select("select", b.less("less", marks, 2), scaled, b.equal("equal", marks, 3))

    rows = [
        b.sum("sum", chosen, 1, keepdims=True),
        b.mean(name="mean", x=chosen, axes=[0, 1], keepdims=True),
        b.reshape("row", b.max("max", chosen, axes=(0, -2)), (1, 1, 16)),
        b.take("take", b.softmax("softmax", chosen), axis=1, indices=[3, -1]),
        b.slice("reversed", b.softmax(name="down", x=chosen, axis=1), 1, 4, -1, step=-2),
    ]

    image = b.pad("pad", b.input("image", (1, 2, 6, 6)), (0, 0, 1, (0, 2)), mode="reflect")
    weight, bias = b.parameter("conv.weight", (4, 1, 2, 2)), b.parameter("conv.bias", (4,))
    image = b.conv(
        "conv", image, weight, bias, stride=1, padding=(1, (0, 1)), dilation=2, groups=2, fp16=True
    )
    image = b.max_pool("max_pool", b.relu("relu", image), 2, stride=1, padding=0, dilation=1)
    image = b.average_pool(name="average_pool", x=image, window=(3, 3), padding=1, count_padding=False)
    return b.finish(b.concat("rows", rows, 1), image=b.pad(name="edged", x=image, widths=1, value=0.5))
