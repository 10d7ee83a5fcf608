"""The graphs and their evaluator, against the architectures written out directly in FP64."""

import math

import numpy as np
import pytest
from checkpoints import SIZES, tensors_of

from ipubuild.graph import GraphBuilder
from ipubuild.ipu.models.architectures import siglip, vit
from ipubuild.ipu.models.checkpoints import seeded
from ipubuild.ipu.models.checkpoints.weights import reader
from ipubuild.ipu.models.inputs import images, seeds
from ipubuild.ipu.models.reference import fp32

PIXELS = np.random.default_rng(0).uniform(-1, 1, (2, 3, 23, 23)).astype(np.float32)


class Direct:
    def __init__(self, graph):
        self.tensors = {name: tensor.astype(np.float64) for name, tensor in tensors_of(graph).items()}

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors[f"{name}.bias"]

    def norm(self, name, x, epsilon):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return x * self.tensors[f"{name}.weight"] + self.tensors[f"{name}.bias"]

    def convolve(self, name, image):
        windows = [image[:, y : y + 7, x : x + 7] for y in (0, 7, 14) for x in (0, 7, 14)]
        return (
            np.einsum("tcyx,wcyx->tw", windows, self.tensors[f"{name}.weight"]) + self.tensors[f"{name}.bias"]
        )


def attend(q, k, v):
    heads = []
    for head in (slice(0, 12), slice(12, 24), slice(24, 36)):
        weights = np.exp(q[:, head] @ k[:, head].T / math.sqrt(12))
        heads.append(weights / weights.sum(1, keepdims=True) @ v[:, head])
    return np.hstack(heads)


def tanh_gelu(x):
    return x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def direct_siglip(model, image):
    def mlp(at, x):
        return model.linear(f"{at}.mlp.fc2", tanh_gelu(model.linear(f"{at}.mlp.fc1", x)))

    x = model.convolve("embeddings.patch_embedding", image)
    x += model.tensors["embeddings.position_embedding.weight"]
    for at in ("encoder.layers.0", "encoder.layers.1"):
        normed = model.norm(f"{at}.layer_norm1", x, 1e-6)
        mixed = attend(*(model.linear(f"{at}.self_attn.{role}_proj", normed) for role in "qkv"))
        x += model.linear(f"{at}.self_attn.out_proj", mixed)
        x += mlp(at, model.norm(f"{at}.layer_norm2", x, 1e-6))
    x = model.norm("post_layernorm", x, 1e-6)
    weights, biases = (
        np.split(model.tensors[f"head.attention.in_proj_{part}"], 3) for part in ("weight", "bias")
    )
    sources = (model.tensors["head.probe"][0], x, x)
    x = attend(*(each @ weight.T + bias for each, weight, bias in zip(sources, weights, biases, strict=True)))
    x = model.linear("head.attention.out_proj", x)
    return x + mlp("head", model.norm("head.layernorm", x, 1e-6))


def direct_vit(model, image):
    patches = model.convolve("embeddings.patch_embeddings.projection", image)
    x = np.vstack([model.tensors["embeddings.cls_token"][0], patches])
    x += model.tensors["embeddings.position_embeddings"][0]
    for at in ("encoder.layer.0", "encoder.layer.1"):
        normed = model.norm(f"{at}.layernorm_before", x, 1e-12)
        mixed = attend(
            *(model.linear(f"{at}.attention.attention.{role}", normed) for role in ("query", "key", "value"))
        )
        x += model.linear(f"{at}.attention.output.dense", mixed)
        hidden = model.linear(f"{at}.intermediate.dense", model.norm(f"{at}.layernorm_after", x, 1e-12))
        x += model.linear(f"{at}.output.dense", hidden * np.vectorize(math.erfc)(-hidden / math.sqrt(2)) / 2)
    return model.linear("classifier", model.norm("layernorm", x, 1e-12)[:1])


@pytest.mark.parametrize(("builder", "direct"), [(siglip.graph, direct_siglip), (vit.graph, direct_vit)])
def test_a_graph_computes_its_architecture(builder, direct):
    graph = builder(2, **SIZES)
    read = reader(seeds.weights(graph, 0), {}, None)
    (output,) = fp32.evaluate(graph, read, {"patches": images.patches(PIXELS, 7)}).values()
    assert output.dtype == np.float32
    np.testing.assert_allclose(output, [direct(Direct(graph), image) for image in PIXELS], atol=2e-5)


def test_carried_values_are_replaced_together():
    builder = GraphBuilder()
    start = [builder.input("a", (1, 1)), builder.input("b", (1, 1))]
    graph = builder.finish(*builder.repeat("fibonacci", 5, start, lambda a, b: [builder.add("sum", a, b), a]))
    outputs = fp32.evaluate(graph, None, {"a": [[1]], "b": [[1]]})
    assert [output.item() for output in outputs.values()] == [13, 8]


def test_seeded_values_are_the_same_everywhere():
    assert seeded.Seeded("", (2,), 1, 0.5).load().tolist() == [
        1 + 0x13AF / 2**16,
        1 + (0xB949 - 2**16) / 2**16,
    ]


def test_seeds_and_names_give_different_weights():
    graph = siglip.graph(**SIZES)
    firsts = [tensor.flat[:4].tobytes() for seed in (0, 1) for tensor in tensors_of(graph, seed).values()]
    assert len(set(firsts)) == len(firsts)
