"""Packs a set of weights of which some must be computed first. Only this is keyed on the operators."""

from ipubuild.compiler import folding
from ipubuild.compiler import weights as packing
from ipubuild.engine.declare.results import progress
from ipubuild.models import means as coded
from ipubuild.models.checkpoints.weights import Identity, Location, Reader


def pack(
    weights: packing.WeightSet,
    tensors: dict[str, Identity],
    means: dict[str, bytes],
    location: Location,
    reader: Reader,
) -> bytes:
    return packing.pack(weights, coded.reader(means, reader(tensors, location, progress)), folding.value)
