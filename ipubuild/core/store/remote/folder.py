"""A remote that is a shared folder. It needs an atomic rename, and no locks."""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ipubuild.core.store.disk import Disk
from ipubuild.core.store.remote.backend import LAYOUT, PIECE, Alive, Listed, NoRemote

UNFINISHED = "unfinished"


class FolderBackend:
    def __init__(self, top: Path) -> None:
        self._top = top
        self._root = top / LAYOUT

    @cached_property
    def _disk(self) -> Disk:
        """Made on the first write, so that a reader creates nothing."""
        return Disk(self._top)

    def get(self, name: str) -> Iterator[bytes]:
        try:
            with io.FileIO(f"{self._root}/{name}") as file:
                while piece := file.read(PIECE):
                    yield piece
        except FileNotFoundError as error:
            raise error if self._top.exists() else NoRemote("there is no such folder") from None

    def has(self, name: str) -> bool:
        return (self._root / name).exists()

    def put(self, name: str, data: bytes, alive: Alive) -> None:
        path = self._root / name
        with self._disk.aside(self._root / UNFINISHED) as (file, temporary):
            for at in range(0, len(data), PIECE):
                file.write(data[at : at + PIECE])
                alive()
            file.flush()
            os.fsync(file.fileno())
            self._disk.folder(path.parent)
            temporary.replace(path)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self._root}/{name}")  # noqa: PTH108

    def listing(self, folder: str, alive: Alive) -> Iterator[Listed]:
        self._top.stat()  # A share that is not mounted is not an empty one.
        for path in os.scandir(self._root / folder) if (self._root / folder).exists() else ():
            with suppress(FileNotFoundError):
                found = path.stat()
                alive()
                yield Listed(path.name, found.st_size, found.st_mtime)
