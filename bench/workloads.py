"""Graphs for which the ipu-stack project has published figures, planned with no weights."""

import json
from pathlib import Path

from ipubuild.ipu.chip.chip import TILES
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.graph.centring import centred
from ipubuild.ipu.compiler.graph.inputs import scaled
from ipubuild.ipu.compiler.plan.planner import plan
from ipubuild.ipu.compiler.plan.recipe import Machine, parse
from ipubuild.ipu.models.architectures import mlp, siglip

RULES = Path(__file__).resolve().parent.parent / "rules"
TOKENS, WIDTH, HIDDEN, HEADS = 729, 1152, 4304, 16


def mid_of(graph, precision, recipe=None):
    scales = dict.fromkeys(scaled(graph), -4) if precision == "fp8" else {}
    return plan(graph, Machine(precision, TILES), scales, parse(recipe or {})).mid


def blocks(batch, layers):
    return mlp.graph(batch, tokens=TOKENS, width=WIDTH, hidden=HIDDEN, layers=layers)


def attention():
    builder = GraphBuilder()
    x = builder.input("x", (1, TOKENS, WIDTH))
    q, k, v = (builder.gemm(name, x, builder.parameter(f"{name}.weight", (WIDTH, WIDTH))) for name in "qkv")
    return builder.finish(builder.attention("attention", q, k, v, heads=HEADS))


def so400m(batch=1, layers=27):
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_attention_heads": HEADS}
    return siglip.graph(batch, image_size=384, patch_size=14, num_hidden_layers=layers, **sizes)


def as_built(target, batch):
    """The plan of one of the repository's So400m targets, with its saved means and any recipe."""

    def saved(kind):
        file = RULES / f"{target}.{kind}.json"
        return json.loads(file.read_bytes()) if file.exists() else {}

    return mid_of(centred(so400m(batch), saved("means").get("means", ())), "fp8", saved("recipe"))
