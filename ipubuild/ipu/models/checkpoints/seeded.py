"""Random values that are the same on every CPU and in every numpy: BLAKE3 is the generator."""

import math

import numpy as np
from attrs import frozen
from blake3 import blake3
from numpy.typing import NDArray

from ipubuild.ipu.compiler.graph import ir


@frozen
class Seeded:
    """Values spread evenly over `centre` plus or minus `spread`."""

    stream: str
    shape: ir.Shape
    centre: float
    spread: float

    def load(self) -> NDArray[np.float32]:
        noise = blake3(self.stream.encode()).digest(2 * math.prod(self.shape))
        unit = np.frombuffer(noise, "<i2").astype(np.float32).reshape(self.shape) / 2**15
        return np.asarray(unit * np.float32(self.spread) + np.float32(self.centre), np.float32)
