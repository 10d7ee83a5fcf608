"""Packs a set of weights of which some must be computed first. Only this is keyed on the operators."""

from ipubuild.compiler import folding
from ipubuild.compiler import weights as packing
from ipubuild.engine.declare.results import progress
from ipubuild.models.checkpoints.weights import Identity, Location, Reader


def pack(
    weights: packing.WeightSet, tensors: dict[str, Identity], location: Location, reader: Reader
) -> bytes:
    return packing.pack(weights, reader(tensors, location, progress), folding.value)
