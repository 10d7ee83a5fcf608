"""Packs one set of weights."""

from ipubuild.core.declare.results import progress
from ipubuild.ipu.compiler import weights as packing
from ipubuild.ipu.models.checkpoints.weights import Identity, Location, Reader


def pack(
    weights: packing.WeightSet, tensors: dict[str, Identity], location: Location, reader: Reader
) -> bytes:
    return packing.pack(weights, reader(tensors, location, progress))
