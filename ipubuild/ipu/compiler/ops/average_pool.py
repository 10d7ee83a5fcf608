"""The mean of each window."""

import functools
import math
from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand
from ipubuild.ipu.compiler.ops._sliding import Pool, channels_first, patches


@frozen
class AveragePool(Pool):
    count_padding: bool = True  # Whether the padding's zeros count among a window's elements.

    def evaluate(self, x: Array) -> Any:
        counted = self.windows(np.ones_like(x[:1, :1]), self.window, float(self.count_padding))
        return self.windows(x, self.window, 0).sum(axis=-1) / counted.sum(axis=-1)

    def lower(self, work: Lowering, x: Operand) -> Operand:
        indices = self.indices(x.shape, self.window)
        means = work.reduced(patches(x, indices), multiplier=1 / math.prod(self.window))
        means = channels_first(means, self.shape(x.shape))
        inside = functools.reduce(np.multiply.outer, [(index >= 0).mean(axis=1) for index in indices])
        if self.count_padding or inside.min() == 1:
            return means
        return work.apply("recount", "multiply", means, work.constant("counts", 1 / inside))
