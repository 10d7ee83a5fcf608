"""Claims on places, which hold across all the builds and users of a machine, whatever their stores.

A place has one occupant, who keeps files in it. Others may mount a folder of their own on it, privately. Its
removal would undo those mounts, so everyone holds a shared lock on it, and the last to leave removes it.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from ipubuild.core.places import PLACE, PLACE_PREFIX
from ipubuild.core.store.disk import remove

_OCCUPANT = "lock"
_MODE = 0o744  # Other users may open it to lock it, and cannot enter it.


class Claim:
    def __init__(self, place: Path) -> None:
        self.place, self.locks = place, [_hold(place)]
        self.is_ours = os.fstat(self.locks[0]).st_uid == os.geteuid()
        self.occupies = False
        try:
            if self.is_ours:
                self.locks.append(os.open(place / _OCCUPANT, os.O_RDWR | os.O_CREAT, 0o600))
                self.occupies = _try_lock(self.locks[1])
            self.clear()  # A killed build may have left files.
        except BaseException:
            self.release()
            raise

    def clear(self) -> None:
        if self.occupies:
            self.place.chmod(_MODE)
            for child in list(self.place.iterdir()):
                if child.name != _OCCUPANT:
                    remove(child)

    def release(self) -> bool:
        """Gives the place up, and says whether it remains although nobody is using it."""
        try:
            if not _try_lock(self.locks[0]) or not _is_at(self.locks[0], self.place):
                return False
            if self.is_ours or os.geteuid() == 0:
                remove(self.place)
            return _is_at(self.locks[0], self.place)
        finally:
            for lock in self.locks:
                fcntl.flock(lock, fcntl.LOCK_UN)  # A server may not have closed its copy yet.
                os.close(lock)


def sweep(base: Path) -> None:
    """Removes the places that killed builds have left."""
    for place in base.glob(f"{PLACE_PREFIX}*"):
        with suppress(OSError):
            if PLACE.fullmatch(place.name):
                descriptor = _open(place)
                try:
                    if _try_lock(descriptor) and _is_at(descriptor, place):
                        remove(place)
                finally:
                    os.close(descriptor)


def _hold(place: Path) -> int:
    while True:
        place.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # The last of another build's stages to leave may remove it.
            with suppress(FileExistsError):
                place.mkdir(_MODE)
                place.chmod(_MODE)
            fcntl.flock(descriptor := _open(place), fcntl.LOCK_SH)
            if _is_at(descriptor, place):
                return descriptor
            os.close(descriptor)


def _open(place: Path) -> int:
    return os.open(place, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _is_at(descriptor: int, place: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), place.lstat())
    return False


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
