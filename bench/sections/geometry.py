"""Expansion with the geometry cache disabled, cold and warm. Each workload has a process of its own."""

import multiprocessing
import re
import time
from pathlib import Path
from statistics import median

from bench import workloads
from bench.measure import heading, row
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.compiler.low.footprint import table_bound
from ipubuild.ipu.compiler.search.estimate import Estimator

WORKLOADS = {
    "MLP, batch 2, Repeat 3": lambda: workloads.mid_of(workloads.blocks(2, 3), "fp8"),
    "materialised attention": lambda: workloads.mid_of(workloads.attention(), "fp8"),
    "SigLIP": lambda: workloads.as_built("siglip", 1),
}


def measure(name, runs):
    def milliseconds(work):
        times = []
        for _ in range(runs):
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        return round(1000 * median(times))

    mid, geometry = WORKLOADS[name](), GeometryCache()
    steps = [step for block in expand(mid, geometry).low.blocks for step in block.steps]
    saved = geometry.saved()
    works = [
        lambda: expand(mid, GeometryCache(capacity=0)),
        lambda: expand(mid, GeometryCache()),
        lambda: expand(mid, GeometryCache.restored(saved)),
        lambda: Estimator(geometry).cycles(mid),
        lambda: table_bound(steps, mid.tiles),
    ]
    times = [f"{milliseconds(work)} ms" for work in works]
    resident = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return *times, len(geometry.entries), f"{geometry.retained / 1e6:.1f} MB", f"{resident / 1e6:.0f} MB"


def run(folder, options):
    heading("Workload", "Disabled", "Cold", "Warm", "Recost", "Footprint", "Pairs", "Retained", "Peak RSS")
    for name in WORKLOADS:
        with multiprocessing.get_context("spawn").Pool(1) as process:
            row(name, *process.apply(measure, (name, options.runs)))
