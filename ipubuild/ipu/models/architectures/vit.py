"""ViT, with a classifier or without."""

from typing import Any

from ipubuild.ipu.compiler.graph.builder import GraphBuilder, Value
from ipubuild.ipu.compiler.graph.ir import Graph, Tensor
from ipubuild.ipu.models.architectures.config import VIT, VisionConfig, from_keywords
from ipubuild.ipu.models.architectures.layers import EncoderNames, Layers

POOLER = "pooler.dense"
_NAMES = EncoderNames(
    layer="encoder.layer.{i}.",
    norm1="layernorm_before",
    qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    out="attention.output.dense",
    norm2="layernorm_after",
    up="intermediate.dense",
    down="output.dense",
)


def graph(batch: int = 1, **sizes: Any) -> Graph:
    """Patches `[B, tokens, values]` to logits `[B, 1, labels]`. `sizes` are `VisionConfig`'s fields."""
    config = from_keywords(sizes, VIT)
    builder = GraphBuilder()
    layers = Layers(builder, config)
    x = builder.slice("final.class", _encoded(layers, config, batch), 1, 0, 1)
    x = layers.norm("final.norm", x, "layernorm")
    x = layers.dense("classifier", x, config.num_labels, "classifier", fp16=True)
    return builder.finish(builder.reshape("logits", x, x.shape))


def headless(pooler_output_size: int, batch: int = 1, **sizes: Any) -> Graph:
    """Patches to the outputs of transformers' `ViTModel`. A size of 0 leaves out the pooler."""
    config = from_keywords(sizes, VIT)
    builder = GraphBuilder()
    layers = Layers(builder, config)
    tokens = layers.norm("final.norm", _encoded(layers, config, batch), "layernorm")
    if not pooler_output_size:
        return builder.finish(last_hidden_state=tokens)
    x = builder.slice("final.class", tokens, 1, 0, 1)
    x = builder.tanh("pooler.tanh", layers.dense("pooler", x, pooler_output_size, POOLER, fp16=True))
    return builder.finish(last_hidden_state=tokens, pooler_output=x)


def _encoded(layers: Layers, config: VisionConfig, batch: int) -> Value:
    builder, width = layers.builder, config.hidden_size
    patches = layers.patches(config, batch, "embeddings.patch_embeddings.projection")
    token = builder.parameter("stem.class", (1, 1, width), Tensor("embeddings.cls_token", (1, 1, width)))
    if batch > 1:
        token = builder.broadcast("stem.classes", token, (batch, 1, width))
    x = builder.concat("stem.tokens", [token, patches], axis=1)
    positions = Tensor("embeddings.position_embeddings", (1, *x.shape[1:]))
    x = builder.add("stem.position", x, builder.parameter("stem.positions", x.shape[1:], positions))
    return layers.encoder(x, _NAMES, config.qkv_bias)
