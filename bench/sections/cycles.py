"""Modelled cycles, beside those that the ipu-stack project measured on hardware. Nothing here is timed."""

import math
from unittest.mock import patch

from bench import workloads
from bench.measure import heading, row
from ipubuild.compiler.backend.place import place
from ipubuild.compiler.backend.schedule import schedule
from ipubuild.compiler.graph import ir
from ipubuild.compiler.low.expand import expand
from ipubuild.package.costs import timeline
from ipubuild.package.program import Phase
from ipubuild.target.chip import TILES

PACKING = 3.5  # Cycles for each element that is packed into panels or unpacked, as measured: 3 to 4.


def shares(mid, loop):
    """Cycles in GEMMs, other kernels and exchange: of one iteration of `loop`, or else of everything."""
    low = expand(mid).low
    found = {"gemm": 0, "other": 0, "exchange": 0}
    for block, step, cycles in timeline(schedule(low, place(low, 1))):
        if loop in (None, block.name):
            kind = (
                "exchange" if isinstance(step, Phase) else "gemm" if step.kernel.kind == "gemm" else "other"
            )
            found[kind] += cycles // (block.count if loop else 1)
    return found


def packing(graph, loop):
    """What it would cost, spread evenly, to pack each product's activations and unpack its result."""
    elements = 0
    shapes = {node.name: node.shape for node in graph.operations()}
    for outer in graph.nodes:
        is_loop = isinstance(outer, ir.Repeat)
        if loop in (None, outer.name):
            for node in outer.body if is_loop else [outer]:
                times = outer.count if is_loop and not loop else 1
                if isinstance(node, ir.Gemm):
                    elements += times * math.prod(node.shape[:-1]) * sum(shapes[node.operands[1]])
                elif isinstance(node, ir.Attention):
                    (batch, queries, width), keys = node.shape, shapes[node.operands[1]][1]
                    elements += times * 2 * batch * (node.heads * queries * keys + (queries + keys) * width)
    return round(PACKING * elements / TILES)


def run(folder, options):
    grids = {"plans": {"block.up": {"grid": [2, 92, 8]}, "block.down": {"grid": [3, 18, 27]}}}
    single, double = (workloads.saved_recipe(name) for name in ("siglip", "siglip-b2"))
    cases = [
        ("MLP, FP16, grids 2x92x8 and 3x18x27", workloads.blocks(1, 1), "fp16", grids, None, 172_236),
        (
            "encoder layer of a one-layer model, default plan",
            workloads.so400m(1, 1),
            "fp8",
            {},
            "encoder",
            438_366,
        ),
        ("encoder layer of `siglip`", workloads.so400m(), "fp8", single, "encoder", 367_000),
        ("`siglip`", workloads.so400m(), "fp8", single, None, 10_088_124),
        ("`siglip-b2`", workloads.so400m(2), "fp8", double, None, 16_065_444),
    ]
    heading(
        "Workload",
        "Hardware",
        "Modelled",
        "Gap",
        "GEMMs",
        "Other kernels",
        "Exchange",
        "Pairing saves",
        "Packing would add",
    )
    for name, graph, precision, recipe, loop, hardware in cases:
        mid = workloads.mid_of(graph, precision, recipe)
        found = shares(mid, loop)
        with patch("ipubuild.compiler.backend.phases._pairable", lambda copy, tiles: copy.words < 0):
            unpaired = sum(shares(mid, loop).values())
        total = sum(found.values())
        figures = [f"{each:,}" for each in (*found.values(), unpaired - total, packing(graph, loop))]
        row(name, f"{hardware:,}", f"{total:,}", f"{total / hardware - 1:+.0%}", *figures)
