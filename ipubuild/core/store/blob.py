"""Names for content, and trees of them."""

import binascii
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal, NewType, TypeAlias

from blake3 import blake3

Digest = NewType("Digest", str)  # BLAKE3 of some bytes, uncompressed, in hex.
Key = NewType("Key", str)  # BLAKE3 of the manifest that says how some bytes are made.
Kind = Literal["bytes", "text", "value", "executable", "link", "folder"]

INLINE_LIMIT = 4096


@dataclass(frozen=True)
class Blob:
    """The digest and size of some bytes. Small ones travel `inline`, inside their record."""

    digest: Digest
    size: int
    kind: Kind = "bytes"
    inline: bytes | None = field(default=None, compare=False, repr=False)


Tree: TypeAlias = "Blob | Mapping[str, Tree]"


def digest_of(data: bytes | memoryview) -> Digest:
    return Digest(blake3(data).hexdigest())


def inline_blob(data: bytes, kind: Kind = "bytes") -> Blob:
    return Blob(digest_of(data), len(data), kind, data)


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Blob]]:
    """Each blob of a tree, with its names joined by slashes."""
    if isinstance(tree, Blob):
        yield prefix, tree
    else:
        for name, child in tree.items():
            yield from leaves(child, f"{prefix}/{name}" if prefix else name)


def stored_digests(tree: Tree) -> set[Digest]:
    """The blobs of a tree that have files of their own."""
    return {blob.digest for _, blob in leaves(tree) if blob.inline is None}


def is_portable(tree: Tree) -> bool:
    """Whether its links all stay inside it, and so mean the same on every machine."""
    return all(_stays_inside(name, blob) for name, blob in leaves(tree) if blob.kind == "link")


def _stays_inside(name: str, link: Blob) -> bool:
    # A link may climb only at its start, where no other link can have led it elsewhere.
    target = PurePosixPath(os.fsdecode(link.inline or b"/"))
    climbs = target.parts.count("..")
    is_plain = not target.is_absolute() and "\0" not in str(target) and ".." not in target.parts[climbs:]
    return is_plain and climbs < len(PurePosixPath(name).parts)


def tree_to_json(tree: Tree, *, with_inline: bool = True) -> Any:
    if not isinstance(tree, Blob):
        return {name: tree_to_json(child, with_inline=with_inline) for name, child in tree.items()}
    if tree.inline is None or not with_inline:
        return [tree.kind, tree.digest, tree.size]
    return [tree.kind, binascii.b2a_base64(tree.inline, newline=False).decode()]


def tree_from_json(data: Any) -> Tree:
    if isinstance(data, dict):
        return {name: tree_from_json(child) for name, child in data.items()}
    if len(data) == 2:
        return inline_blob(binascii.a2b_base64(data[1]), data[0])
    return Blob(checked_digest(data[1]), int(data[2]), data[0])


def checked_digest(text: str) -> Digest:
    """Digests become file names, so one that was read from a file must be nothing but a digest."""
    if len(text) != 64 or text.strip("0123456789abcdef"):
        raise ValueError(f"not a digest: {text!r}")
    return Digest(text)
