"""Shows folders at the paths of others, to this process and its descendants alone."""

import ctypes
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ipubuild.core.processes.server import python_command

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x80000
_MS_LOCKED = 0xE  # nosuid, nodev and noexec, which a remount must keep. statvfs gives them the same bits.
_LIBC = ctypes.CDLL(None, use_errno=True)


class Mount(NamedTuple):
    folder: Path
    place: Path
    is_writable: bool = True


def mount(mounts: Iterable[Mount]) -> None:
    """The process must have one thread. It takes a user namespace only if it lacks the right without one."""
    user, group = os.geteuid(), os.getegid()
    if _LIBC.unshare(_CLONE_NEWNS):
        _check(_LIBC.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{user} {user} 1"),
            ("gid_map", f"{group} {group} 1"),
        ):
            Path("/proc/self", name).write_text(text)
    _check(_LIBC.mount(None, b"/", None, _MS_REC | _MS_SLAVE, None))
    for folder, place, is_writable in mounts:
        _check(_LIBC.mount(bytes(folder), bytes(place), None, _MS_BIND | _MS_REC, None))
        if not is_writable:
            kept = os.statvfs(place).f_flag & _MS_LOCKED
            _check(_LIBC.mount(None, bytes(place), None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept, None))


def are_allowed(folder: Path) -> bool:
    """Tries a mount on this folder, in a process of its own."""
    return not subprocess.run(
        python_command(__name__, ["-I", "-S"], str(folder)), capture_output=True
    ).returncode


def main(folder: str) -> None:
    mount([Mount(Path(folder), Path(folder))])


def _check(result: int) -> None:
    if result:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
