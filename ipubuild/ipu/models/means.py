"""Calibrated means as they are kept: a byte for each channel, which is the top half of an FP16.

Centring on any vector gives the same result in exact arithmetic, so a coarse one will do.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipubuild.ipu.compiler.graph import ir

Read = Callable[[ir.Tensor], NDArray[Any]]
_LARGEST = 57344


def encode(mean: NDArray[Any]) -> bytes:
    halves = np.clip(np.nan_to_num(mean), -_LARGEST, _LARGEST).astype(np.float16)
    return np.asarray((halves.view(np.uint16) + 0x80) >> 8, np.uint8).tobytes()


def decode(codes: bytes) -> NDArray[np.float32]:
    return (np.frombuffer(codes, np.uint8).astype(np.uint16) << 8).view(np.float16).astype(np.float32)


def reader(means: Mapping[str, bytes], read: Read) -> Read:
    """It reads a centred graph's tensors. `means` are by tensor, and `read` gives the checkpoint's."""
    return lambda tensor: decode(means[tensor.name]) if tensor.is_mean else read(tensor)
