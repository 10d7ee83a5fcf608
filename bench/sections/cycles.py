"""Modelled cycles, beside those that Poplar and ipu-stack took on hardware. Nothing here is timed."""

import shutil
from pathlib import Path

from bench import workloads
from bench.measure import DOIT, heading, row, timed
from ipubuild.ipu.compiler.backend.place import place
from ipubuild.ipu.compiler.backend.schedule import schedule
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.package.costs import timeline
from ipubuild.ipu.package.program import Phase
from ipubuild.ipu.package.read import read

ROOT = Path(__file__).parents[2]
# PopRT's benchmarks, as batch / throughput x 1.5 GHz. They include the host's transfers.
POPLAR = {
    "resnet50": ("ResNet-50, batch 1, FP16", 480_000),
    "bert_base": ("BERT-base, 16 x 128, FP16", 4_980_000),
    "vit_base": ("ViT-base, batch 8, FP16", 4_620_000),
}


def scheduled(mid):
    low = expand(mid).low
    return schedule(low, place(low, 1))


def built(folder, name):
    """The program of a package that is built from a graph with random weights."""
    (folder / f"rules/{name}.toml").write_text(f'graph = "networks:{name}"\nprecision = "fp16"\n')
    timed([*DOIT, f"build:{name}"], folder)
    return read(folder / f"build/{name}/{name}.ipupkg").program


def compared(name, program, hardware, loop=None):
    """Prints the cycles of one iteration of `loop`, or else of everything."""
    found = {"gemm": 0, "other": 0, "exchange": 0}
    for block, step, cycles in timeline(program):
        if loop in (None, block.name):
            kind = (
                "exchange" if isinstance(step, Phase) else "gemm" if step.kernel.kind == "gemm" else "other"
            )
            found[kind] += cycles // (block.count if loop else 1)
    total = sum(found.values())
    row(
        name,
        f"{hardware:,}",
        f"{total:,}",
        f"{total / hardware - 1:+.0%}",
        *(f"{n:,}" for n in found.values()),
    )


def run(folder, options):
    shutil.copy(ROOT / "examples/cc/dodo.py", folder)
    shutil.copy(ROOT / "bench/networks.py", folder)
    (folder / "rules").mkdir()
    single, parts = scheduled(workloads.as_built("siglip", 1)), ("GEMMs", "Other kernels", "Exchange")
    heading("Model", "Poplar, on hardware", "Modelled", "Gap", *parts)
    compared("`siglip`", single, 15_987_659)
    for name, (title, hardware) in POPLAR.items():
        compared(title, built(folder, name), hardware)

    grids = {"plans": {"block.up": {"grid": [2, 92, 8]}, "block.down": {"grid": [3, 18, 27]}}}
    sent = {"resident": {f"{name}:right": False for name in grids["plans"]}}
    mlp = workloads.mid_of(workloads.blocks(1, 1), "fp16", grids | sent)
    heading("Workload", "ipu-stack, on hardware", "Modelled", "Gap", *parts)
    compared("MLP, FP16, grids 2x92x8 and 3x18x27", scheduled(mlp), 172_236)
    compared("encoder layer of `siglip`", single, 367_000, "encoder")
    compared("`siglip`", single, 10_088_124)
    compared("`siglip-b2`", scheduled(workloads.as_built("siglip-b2", 2)), 16_065_444)
