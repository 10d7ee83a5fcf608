"""A stack of MLP blocks: GEMM, GELU, GEMM, with no bias or residual."""

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph.builder import GraphBuilder, Value
from ipubuild.ipu.compiler.graph.ir import Graph, Tensor
from ipubuild.ipu.models.architectures.config import MAX_LAYERS


def graph(batch: int = 1, *, tokens: int, width: int, hidden: int, layers: int) -> Graph:
    if layers > MAX_LAYERS:
        raise BuildError(f"config: layers is {layers}; the limit is {MAX_LAYERS}")
    builder = GraphBuilder()

    def dense(role: str, x: Value, columns: int) -> Value:
        tensor = Tensor(f"layers.{{i}}.{role}.weight", (columns, x.shape[-1]))
        weight = builder.parameter(f"block.{role}.weight", tensor.shape, tensor)
        return builder.gemm(f"block.{role}", x, weight)

    def block(x: Value) -> list[Value]:
        return [dense("down", builder.gelu("block.gelu", dense("up", x, hidden)), width)]

    x = builder.input("x", (batch, tokens, width))
    return builder.finish(*builder.repeat("block", layers, [x], block))
