"""ViT image classifiers."""

from typing import Any

from ipubuild.compiler.graph.builder import GraphBuilder
from ipubuild.compiler.graph.ir import Graph, Tensor
from ipubuild.models.architectures.config import VIT, from_keywords
from ipubuild.models.architectures.layers import EncoderNames, Layers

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
    width = config.hidden_size
    patches = layers.patches(batch, "embeddings.patch_embeddings.projection")
    token = builder.parameter("stem.class", (1, 1, width), Tensor("embeddings.cls_token", (1, 1, width)))
    if batch > 1:
        token = builder.broadcast("stem.classes", token, (batch, 1, width))
    x = builder.concat("stem.tokens", [token, patches], axis=1)
    positions = Tensor("embeddings.position_embeddings", (1, *x.shape[1:]))
    x = builder.add("stem.position", x, builder.parameter("stem.positions", x.shape[1:], positions))
    x = builder.slice("final.class", layers.encoder(x, _NAMES), 1, 0, 1)
    x = layers.norm("final.norm", x, "layernorm")
    x = layers.dense("classifier", x, config.num_labels, "classifier", fp16=True)
    return builder.finish(builder.reshape("logits", x, x.shape))
