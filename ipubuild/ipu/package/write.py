"""Writes the part of a package that comes before its program and weights."""

from collections.abc import Mapping
from typing import Any, Protocol

from blake3 import blake3

from ipubuild.core import codec
from ipubuild.ipu.package.file import HEADER, MAGIC, VERSION, Index, Section
from ipubuild.ipu.package.operations import Operation


class Digested(Protocol):
    @property
    def digest(self) -> str: ...
    @property
    def size(self) -> int: ...


def write(
    program: Digested,
    code: bytes,
    weights: Mapping[str, Digested],
    preparation: dict[str, Any],
    kernels: dict[str, str],
    operations: tuple[Operation, ...],
    generated: dict[str, tuple[str, ...]],
) -> bytes:
    """The package is this, followed by the encoded program and by the weight blobs in order of name."""
    sections = {name: Section(blob.digest, blob.size) for name, blob in weights.items()}
    tables = Section(program.digest, program.size)
    index = codec.encode(Index(tables, code, sections, preparation, kernels, operations, generated))
    return HEADER.pack(MAGIC, VERSION, len(index), blake3(index).digest()) + index
