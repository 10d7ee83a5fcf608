"""Inputs once their content is known. These are what a key is made from, and what a worker is sent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ipubuild.engine.declare.inputs import Function
from ipubuild.store.blob import Blob, Digest


@dataclass(frozen=True)
class LocalFile:
    """A file outside the store. `stamp` is what the file system said of it when it was hashed."""

    path: Path
    blob: Blob
    stamp: str


@dataclass(frozen=True)
class LocalFolder:
    path: Path
    files: dict[str, LocalFile]


@dataclass(frozen=True)
class Given:
    """A literal, an unkeyed value, or the path of a tool."""

    value: Any


@dataclass(frozen=True)
class SourceFile:
    """The file of a first-party module, with the digest of the very bytes that were fingerprinted."""

    path: Path
    digest: Digest
    fingerprint: str


Resolved: TypeAlias = (
    "Blob | LocalFile | LocalFolder | Given | Function | Mapping[str, Resolved] | Sequence[Resolved]"
)
