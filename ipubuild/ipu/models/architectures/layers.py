"""The layers that the built-in graphs share. `tensors` is always the prefix of a layer's checkpoint names."""

from collections.abc import Sequence

from attrs import frozen

from ipubuild.ipu.compiler.graph.builder import GraphBuilder, Value
from ipubuild.ipu.compiler.graph.ir import Tensor
from ipubuild.ipu.models.architectures.config import EncoderConfig, VisionConfig


@frozen
class EncoderNames:
    """What an architecture calls the parts of an encoder layer."""

    layer: str
    norm1: str
    qkv: tuple[str, str, str]
    out: str
    norm2: str
    up: str
    down: str


@frozen
class Layers:
    builder: GraphBuilder
    config: EncoderConfig

    def affine(
        self, name: str, x: Value, columns: int, weight: Sequence[Tensor], bias: Sequence[Tensor], fp16: bool
    ) -> Value:
        matrix = self.builder.parameter(f"{name}.weight", (columns, x.shape[-1]), *weight)
        product = self.builder.gemm(name, x, matrix, fp16=fp16)
        if not bias:
            return product
        vector = self.builder.parameter(f"{name}.bias", (columns,), *bias)
        return self.builder.add(f"{name}.add", product, vector)

    def dense(
        self, name: str, x: Value, columns: int, *tensors: str, bias: bool = True, fp16: bool = False
    ) -> Value:
        """One GEMM for all the linear layers `tensors`, each of which has `columns` outputs."""
        weights = [Tensor(f"{prefix}.weight", (columns, x.shape[-1])) for prefix in tensors]
        biases = [Tensor(f"{prefix}.bias", (columns,)) for prefix in tensors if bias]
        return self.affine(name, x, columns * len(tensors), weights, biases, fp16)

    def norm(self, name: str, x: Value, tensors: str) -> Value:
        width = x.shape[-1:]
        gain = self.builder.parameter(f"{name}.gain", width, Tensor(f"{tensors}.weight", width))
        bias = self.builder.parameter(f"{name}.bias", width, Tensor(f"{tensors}.bias", width))
        return self.builder.layernorm(name, x, gain, bias, epsilon=self.config.layer_norm_eps)

    def split(self, scope: str, x: Value, parts: str) -> list[Value]:
        """Equal slices of the last axis, one named after each letter of `parts`."""
        width = x.shape[-1] // len(parts)
        return [
            self.builder.slice(f"{scope}.{part}", x, -1, index * width, (index + 1) * width)
            for index, part in enumerate(parts)
        ]

    def patches(self, config: VisionConfig, batch: int, tensors: str) -> Value:
        """The graph's input, an image's patches, projected to tokens. FP8 is too coarse for this GEMM."""
        patch = (config.num_channels, config.patch_size, config.patch_size)
        x = self.builder.input("patches", (batch, config.patches, config.num_channels * config.patch_size**2))
        weight = Tensor(f"{tensors}.weight", (config.hidden_size, *patch))
        bias = Tensor(f"{tensors}.bias", (config.hidden_size,))
        return self.affine("stem.patch", x, config.hidden_size, [weight], [bias], fp16=True)

    def mlp(self, scope: str, x: Value, up: str, down: str, *, fp16: bool = False) -> Value:
        hidden = self.dense(f"{scope}.up", x, self.config.intermediate_size, up, fp16=fp16)
        hidden = self.builder.gelu(f"{scope}.gelu", hidden, exact=self.config.exact_gelu)
        return self.dense(f"{scope}.down", hidden, x.shape[-1], down, fp16=fp16)

    def encoder(self, x: Value, names: EncoderNames, qkv_bias: bool = True) -> Value:
        """Pre-norm transformer layers, as one Repeat."""
        builder, config, at = self.builder, self.config, names.layer

        def layer(x: Value) -> list[Value]:
            normed = self.norm("encoder.norm1", x, at + names.norm1)
            projections = [at + name for name in names.qkv]
            qkv = self.dense("encoder.qkv", normed, config.hidden_size, *projections, bias=qkv_bias)
            q, k, v = self.split("encoder", qkv, "qkv")
            mixed = builder.attention("encoder.attention", q, k, v, heads=config.num_attention_heads)
            mixed = self.dense("encoder.out", mixed, config.hidden_size, at + names.out)
            x = builder.add("encoder.residual1", mixed, x)
            normed = self.norm("encoder.norm2", x, at + names.norm2)
            fed = self.mlp("encoder", normed, at + names.up, at + names.down)
            return [builder.add("encoder.residual2", fed, x)]

        return builder.repeat("encoder", config.num_hidden_layers, [x], layer)[0]
