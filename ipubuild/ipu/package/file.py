"""The frame of an .ipupkg file: a fixed header, the index, the program, then the weight blobs by name."""

import struct
from typing import Any

from attrs import field, frozen

from ipubuild.ipu.package.operations import Operation

MAGIC = b"\x89IPUPKG\n"
VERSION = 3
HEADER = struct.Struct("<8sQQ32s8x")  # Magic, version, the index's length and its BLAKE3.


@frozen
class Section:
    digest: str
    size: int


@frozen
class Index:
    program: Section
    code: bytes
    weights: dict[str, Section]
    preparation: dict[str, Any]
    kernels: dict[str, str] = field(factory=dict)
    operations: tuple[Operation, ...] = ()
    generated: dict[str, tuple[str, ...]] = field(factory=dict)
