"""The two towers of SigLIP and of fixed-resolution SigLIP 2."""

from typing import Any

from ipubuild.ipu.compiler.graph.builder import GraphBuilder, Value
from ipubuild.ipu.compiler.graph.ir import Graph, Tensor
from ipubuild.ipu.models.architectures.config import SIGLIP, SIGLIP_TEXT, from_keywords
from ipubuild.ipu.models.architectures.layers import EncoderNames, Layers

_NAMES = EncoderNames(
    layer="encoder.layers.{i}.",
    norm1="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    norm2="layer_norm2",
    up="mlp.fc1",
    down="mlp.fc2",
)


def graph(batch: int = 1, **sizes: Any) -> Graph:
    """Patches `[B, tokens, values]` to the embedding `[B, 1, width]`. `sizes` are `VisionConfig`'s fields.

    A tower without a pooling head gives its tokens.
    """
    config = from_keywords(sizes, SIGLIP)
    builder = GraphBuilder()
    layers = Layers(builder, config)
    x = layers.patches(config, batch, "embeddings.patch_embedding")
    x = layers.encoder(_positioned(builder, x), _NAMES, config.qkv_bias)
    x = layers.norm("final.norm", x, "post_layernorm")
    return builder.finish(_pool(layers, x) if config.vision_use_head else x)


def text(batch: int = 1, **sizes: Any) -> Graph:
    """Token ids `[B, tokens]` to the embedding `[B, 1, width]`. `sizes` are `TextConfig`'s fields.

    The model was trained to attend to its padding, so there is no mask, and the last token is the result.
    """
    config = from_keywords(sizes, SIGLIP_TEXT)
    builder = GraphBuilder()
    layers = Layers(builder, config)
    length = config.max_position_embeddings
    ids = builder.input("input_ids", (batch, length), integer=True)
    table = Tensor("embeddings.token_embedding.weight", (config.vocab_size, config.hidden_size))
    x = builder.embedding("stem.tokens", builder.parameter("stem.table", table.shape, table), ids)
    x = builder.slice("final.last", layers.encoder(_positioned(builder, x), _NAMES), 1, length - 1, length)
    x = layers.norm("final.norm", x, "final_layer_norm")
    return builder.finish(embedding=layers.dense("head", x, config.projection_size, "head", fp16=True))


def _positioned(builder: GraphBuilder, tokens: Value) -> Value:
    table = Tensor("embeddings.position_embedding.weight", tokens.shape[1:])
    return builder.add("stem.position", tokens, builder.parameter("stem.positions", table.shape, table))


def _pool(layers: Layers, tokens: Value) -> Value:
    """A learned query attends to the tokens. These GEMMs are few and make the result, so they are FP16."""
    builder = layers.builder
    batch, _, width = tokens.shape

    def project(name: str, x: Value, start: int, stop: int) -> Value:
        weight = Tensor("head.attention.in_proj_weight", (3 * width, width), (start, stop))
        bias = Tensor("head.attention.in_proj_bias", (3 * width,), (start, stop))
        return layers.affine(name, x, stop - start, [weight], [bias], fp16=True)

    q = project("head.query", builder.parameter("head.probe", (1, 1, width)), 0, width)
    if batch > 1:
        q = builder.broadcast("head.queries", q, (batch, 1, width))
    k, v = layers.split("head", project("head.kv", tokens, width, 3 * width), "kv")
    x = builder.attention("head.attention", q, k, v, heads=layers.config.num_attention_heads)
    x = layers.dense("head.out", x, width, "head.attention.out_proj", fp16=True)
    normed = layers.norm("head.norm", x, "head.layernorm")
    return builder.add("embedding", layers.mlp("head", normed, "head.mlp.fc1", "head.mlp.fc2", fp16=True), x)
