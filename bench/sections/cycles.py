"""Modelled cycles, beside those that the ipu-stack project measured on hardware. Nothing here is timed."""

import numpy as np

from bench import workloads
from bench.measure import heading, row
from ipubuild.ipu.compiler.backend.place import place
from ipubuild.ipu.compiler.backend.schedule import schedule
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.package.costs import timeline
from ipubuild.ipu.package.program import Phase
from ipubuild.ipu.package.receives import receives

PIECE = 14  # Cycles for each row of 32 bytes in a strided copy, by its formula.


def shares(mid, loop):
    """Cycles of one iteration of `loop`, or else of everything, and its pieces of at most 32 bytes.

    Those are counted on the tile that receives most of them, phase by phase.
    """
    low = expand(mid).low
    found, pieces = {"gemm": 0, "other": 0, "exchange": 0}, 0
    for block, step, cycles in timeline(schedule(low, place(low, 1))):
        if loop in (None, block.name):
            kind = (
                "exchange" if isinstance(step, Phase) else "gemm" if step.kernel.kind == "gemm" else "other"
            )
            found[kind] += cycles // (block.count if loop else 1)
            if isinstance(step, Phase):
                heard = receives(step)
                small = np.bincount(heard.tile, heard.words <= 8)
                pieces += int(small.max()) * (1 if loop else block.count)
    return found, pieces


def run(folder, options):
    grids = {"plans": {"block.up": {"grid": [2, 92, 8]}, "block.down": {"grid": [3, 18, 27]}}}
    mlp = workloads.mid_of(workloads.blocks(1, 1), "fp16", grids)
    one_layer, single = workloads.mid_of(workloads.so400m(1, 1), "fp8"), workloads.as_built("siglip", 1)
    cases = [
        ("MLP, FP16, grids 2x92x8 and 3x18x27", mlp, None, 172_236),
        ("encoder layer of a one-layer model, default plan", one_layer, "encoder", 438_366),
        ("encoder layer of `siglip`", single, "encoder", 367_000),
        ("`siglip`", single, None, 10_088_124),
        ("`siglip-b2`", workloads.as_built("siglip-b2", 2), None, 16_065_444),
    ]
    heading(
        "Workload",
        "Hardware",
        "Modelled",
        "With 32-byte pieces repriced",
        "Gap",
        "GEMMs",
        "Other kernels",
        "Exchange",
    )
    for name, mid, loop, hardware in cases:
        found, pieces = shares(mid, loop)
        total = sum(found.values())
        totals = total, total + PIECE * pieces
        gap = " to ".join(f"{each / hardware - 1:+.0%}" for each in totals)
        row(
            name,
            *(f"{each:,}" for each in (hardware, *totals)),
            gap,
            *(f"{each:,}" for each in found.values()),
        )
