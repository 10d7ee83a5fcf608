"""Compiles a graph with no store or doit, and compares the simulator's answer with numpy's."""

import functools

import numpy as np
from attrs import frozen

from ipubuild.compiler import weights
from ipubuild.compiler.backend.place import place
from ipubuild.compiler.backend.schedule import schedule
from ipubuild.compiler.low.expand import expand
from ipubuild.compiler.plan.planner import plan
from ipubuild.compiler.plan.recipe import Machine, parse
from ipubuild.kernels import toolchain
from ipubuild.kernels.sources import sources_of
from ipubuild.models.checkpoints import checkpoint, seeded
from ipubuild.models.reference import calibration, fp32
from ipubuild.package.program import Package
from ipubuild.sim.device import Device


@functools.cache
def _object(kernel):
    return toolchain.compile_kernel(kernel, sources_of(kernel.kind))


@functools.cache
def _code(kernels):
    return toolchain.link({kernel.name: _object(kernel) for kernel in kernels})


def planned(graph, tiles=8, precision="fp16", recipe=None, **options):
    scales = dict.fromkeys(calibration.sites(graph), -4) if precision == "fp8" else {}
    return plan(graph, Machine(precision, tiles), scales, parse(recipe or {}), **options)


@frozen
class Compiled:
    graph: object
    planned: object
    low: object
    package: Package

    def run(self, seed=0):
        return Device(self.package).run(seeded.inputs(self.graph, seed))

    def cosine(self, seed=0):
        """The lowest over the graph's outputs."""
        expected = fp32.evaluate(self.graph, reader(self.graph), seeded.inputs(self.graph, seed))
        return min(cosine(output, expected[name]) for name, output in self.run(seed).items())


def reader(graph):
    return checkpoint.reader(seeded.weights(graph, 0))


def cosine(a, b):
    assert a.shape == b.shape
    a, b = a.ravel().astype(float), b.ravel().astype(float)
    return float(np.nan_to_num(a @ b / np.linalg.norm(a) / np.linalg.norm(b), nan=-1))


def compiled(graph, *arguments, geometry=None, **options):
    result = planned(graph, *arguments, **options)
    expanded = expand(result.mid, geometry)
    linked = _code(frozenset(expanded.kernels.values()))
    program = schedule(expanded.low, place(expanded.low, linked.code_elements))
    blobs = {name: weights.pack(each, reader(graph)) for name, each in result.weights.items()}
    blobs = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
    return Compiled(graph, result, expanded.low, Package(program, linked.code, blobs, {}))
