"""The maximum of each window. The padding takes no part."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand
from ipubuild.ipu.compiler.ops._sliding import Pool, channels_first, patches


@frozen
class MaxPool(Pool):
    def evaluate(self, x: Array) -> Any:
        return self.windows(x, self.window, -np.inf).max(axis=-1)

    def lower(self, work: Lowering, x: Operand) -> Operand:
        indices = self.indices(x.shape, self.window)
        # A tap in the padding reads another tap of its window again.
        indices = [np.where(index < 0, index.max(axis=1, keepdims=True), index) for index in indices]
        return channels_first(work.reduced(patches(x, indices), maximum=True), self.shape(x.shape))
