"""Packs a set of weights of which some must be computed first. Only this is keyed on the operators."""

from ipubuild.core.declare.results import progress
from ipubuild.ipu.compiler import folding, ops
from ipubuild.ipu.compiler import weights as packing
from ipubuild.ipu.models import means as coded
from ipubuild.ipu.models.checkpoints.weights import Identity, Location, Reader

# Centred and transposed layers need these, so they are imported once for all the layers' processes.
for _name in "add", "gemm", "pad", "reshape", "subtract", "transpose":
    ops.operator_class(_name)


def pack(
    weights: packing.WeightSet,
    tensors: dict[str, Identity],
    means: dict[str, bytes],
    location: Location,
    reader: Reader,
) -> bytes:
    return packing.pack(weights, coded.reader(means, reader(tensors, location, progress)), folding.value)
