"""Packs a set of weights of which some must be computed first. Only this is keyed on the operators."""

from ipubuild.core.declare.results import progress
from ipubuild.ipu.compiler import folding
from ipubuild.ipu.compiler import weights as packing
from ipubuild.ipu.models import means as coded
from ipubuild.ipu.models.checkpoints.weights import Identity, Location, Reader


def pack(
    weights: packing.WeightSet,
    tensors: dict[str, Identity],
    means: dict[str, bytes],
    location: Location,
    reader: Reader,
) -> bytes:
    return packing.pack(weights, coded.reader(means, reader(tensors, location, progress)), folding.value)
