"""What a kind of remote must offer: named objects, each replaced whole or not at all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from ipubuild.errors import BuildError

LAYOUT = "v1"
PIECE = 1 << 18  # Bytes moved between two signs of life.
ABANDON = 120  # Seconds after which a request that nobody waits for any more lets go of its thread.
THREADS = 8


class Fault(BuildError):
    """The remote failed. The message holds no secret."""

    def __init__(self, reason: str, *, may_pass: bool = False) -> None:
        super().__init__(reason)
        self.may_pass = may_pass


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

    def put(self, name: str, data: bytes, alive: Callable[[], None]) -> None:
        """Calls `alive` whenever the other side shows that it is."""

    def delete(self, name: str) -> None:
        """An object that has already gone is no fault."""

    def listing(self, folder: str) -> Iterator[Listed]: ...
