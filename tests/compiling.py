"""Compiles a graph with no store or doit, and compares the simulator's answer with numpy's."""

import functools

import numpy as np
from attrs import evolve, frozen

from ipubuild.ipu.compiler import folding, weights
from ipubuild.ipu.compiler.backend.place import place
from ipubuild.ipu.compiler.backend.schedule import schedule
from ipubuild.ipu.compiler.graph.inputs import scaled
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.compiler.operations import described
from ipubuild.ipu.compiler.plan.planner import plan
from ipubuild.ipu.compiler.plan.recipe import Machine, parse
from ipubuild.ipu.kernels import toolchain
from ipubuild.ipu.kernels.sources import sources_of
from ipubuild.ipu.models.architectures import siglip
from ipubuild.ipu.models.checkpoints import weights as checkpoint_weights
from ipubuild.ipu.models.inputs import seeds
from ipubuild.ipu.models.reference import fp32
from ipubuild.ipu.package.form import check_blobs
from ipubuild.ipu.package.program import Calls, Package
from ipubuild.ipu.sim.device import Device

_SIZES = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
SO400M = siglip.graph(image_size=384, patch_size=14, **_SIZES)


@functools.cache
def _object(kernel):
    return toolchain.compile_kernel(kernel, sources_of(kernel.source.file))


@functools.cache
def _code(kernels):
    return toolchain.link({kernel.name: _object(kernel) for kernel in kernels})


def planned(graph, tiles=8, precision="fp16", recipe=None, **options):
    scales = dict.fromkeys(scaled(graph), -4) if precision == "fp8" else {}
    return plan(graph, Machine(precision, tiles), scales, parse(recipe or {}), **options)


@frozen
class Compiled:
    graph: object
    planned: object
    low: object
    package: Package

    def run(self, seed=0, **inputs):
        return Device(self.package, refill=True).run(inputs or seeds.inputs(self.graph, seed))

    def cosine(self, seed=0):
        """The lowest over the graph's outputs."""
        return min(cosine(*pair) for pair in self._pairs(seeds.inputs(self.graph, seed)))

    def error(self, seed=0, **inputs):
        """The largest relative error over the graph's outputs."""
        return max(relative_error(*pair) for pair in self._pairs(inputs or seeds.inputs(self.graph, seed)))

    def kernels(self):
        """Each step's, less those of copies."""
        return [
            step.kernel.name
            for step in self.package.program.steps
            if isinstance(step, Calls) and step.kernel.kind != "copy"
        ]

    def _pairs(self, inputs):
        expected, outputs = fp32.evaluate(self.graph, reader(self.graph), inputs), self.run(**inputs)
        assert outputs.keys() == expected.keys()
        return [(outputs[name], expected[name]) for name in outputs]


def reader(graph):
    return checkpoint_weights.reader(seeds.weights(graph, 0), {}, None)


def cosine(a, b):
    assert a.shape == b.shape
    a, b = a.ravel().astype(float), b.ravel().astype(float)
    return float(np.nan_to_num(a @ b / np.linalg.norm(a) / np.linalg.norm(b), nan=-1))


def relative_error(got, want):
    assert got.shape == want.shape
    missed = np.linalg.norm(got.astype(float) - want)
    return float(np.nan_to_num(missed and missed / np.linalg.norm(want), nan=np.inf))


def packaged(mid, sets=(), read=None, geometry=None):
    """The low program and the package, which has no weights without `read`."""
    expanded = expand(mid, geometry)
    linked = _code(frozenset(expanded.kernels.values()))
    program = schedule(expanded.low, place(expanded.low, linked.code_elements))
    blobs = {name: np.frombuffer(weights.pack(sets[name], read, folding.value), np.uint8) for name in sets}
    if read:
        check_blobs(program.room().weights, {name: len(blob) for name, blob in blobs.items()})
    return expanded.low, Package(program, linked.code, blobs, {}, linked.digests, generated=linked.generated)


def compiled(graph, *arguments, geometry=None, **options):
    result = planned(graph, *arguments, **options)
    low, package = packaged(result.mid, result.weights, reader(graph), geometry)
    return Compiled(graph, result, low, evolve(package, operations=described(graph, result.mid)))
