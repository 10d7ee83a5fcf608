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
