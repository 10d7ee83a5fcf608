"""Shows one folder at the path of another, to this process and its descendants alone."""

import ctypes
import os
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_LIBC = ctypes.CDLL(None, use_errno=True)


def mount(folder: Path, place: Path) -> None:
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
    _check(_LIBC.mount(bytes(folder), bytes(place), None, _MS_BIND, None))


def main(folder: str) -> None:
    """Exits with 0 if this system allows such a mount."""
    mount(Path(folder), Path(folder))


def _check(result: int) -> None:
    if result:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
