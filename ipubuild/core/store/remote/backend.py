"""What a kind of remote must offer: named objects, each replaced whole or not at all."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ipubuild.core.errors import BuildError
from ipubuild.core.files import read_file

LAYOUT = "v1"
PIECE = 1 << 18  # Bytes moved between two signs of life.
ABANDON = 120  # Seconds after which a request that nobody waits for any more lets go of its thread.
THREADS = 8
# Every request says this. Even a chunk changes: it can be absent, pruned, or damaged and then replaced.
REVALIDATE = {"Cache-Control": "no-cache"}
TOO_LARGE = (
    "it answered 413, so it limits the size of an upload. "
    "Raise that limit to 64 MB; nginx calls it client_max_body_size"
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w\s+/=]*-----END CERTIFICATE-----")


class Fault(BuildError):
    """The remote failed. The message holds no secret."""

    def __init__(self, reason: str, *, may_pass: bool = False) -> None:
        super().__init__(reason)
        self.may_pass = may_pass


class Busy(Fault):
    """The remote is up, and asks its clients to slow down. It may have said for how many seconds."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Unsupported(Fault):
    """The server does not list folders, or does not delete. It may still serve builds."""


class NoRemote(FileNotFoundError):
    """The object is absent because the whole bucket or folder is. The message says which."""


class Alive(Protocol):
    def __call__(self, *, buffered: int = 0) -> None:
        """The other side has shown that it is alive. It may not yet have read the last `buffered` bytes."""


@dataclass(frozen=True)
class Listed:
    name: str  # Within its folder.
    size: int
    written: float


class Backend(Protocol):
    """A name is `folder/file`. Any thread may call these, and they fail with Fault or OSError."""

    def get(self, name: str) -> Iterator[bytes | memoryview]:
        """Yields bytes as they come. Raises FileNotFoundError if there is no such object."""

    def has(self, name: str) -> bool: ...

    def put(self, name: str, data: bytes, alive: Alive) -> None: ...

    def delete(self, name: str) -> None:
        """An object that has already gone is no fault."""

    def listing(self, folder: str, alive: Alive) -> Iterator[Listed]: ...


def certificates(ca_file: Path) -> str:
    """A bundle's certificates, without the comments between them, which need not be ASCII."""
    try:
        found = _CERTIFICATE.findall(read_file(ca_file))
    except OSError as error:
        raise Fault(f"its ca_file {ca_file} cannot be read: {error.strerror}") from None
    if not found:
        raise Fault(f"its ca_file {ca_file} holds no certificate in PEM form")
    return b"\n".join(found).decode()
