"""Tells the servers that a stage started from those that it did not, which may read anything for it."""

import os
import re
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ipubuild.core.trace.paths import Paths

# These look up users or take log lines, and read nothing for the stage.
_HARMLESS = ("/dev/log", "/run/nscd/", "/var/run/nscd/", "/run/systemd/", "/var/lib/sss/")
# In /proc/net: a socket's port, its peer's, and its inode.
_SOCKET = re.compile(r"^ *\d+: \w+:(\w+) \w+:(\w+)(?: +\S+){6} +(\d+)", re.MULTILINE)

Resolve = Callable[[str], str]  # Gives the real path of a socket's file.


class Sockets:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._bound: set[str] = set()  # The stage's own: their inodes, ports and abstract names.
        self._others: set[str] = set()
        # What a stage waits for may be a server of its own that has yet to start.
        self._unanswered: dict[str, str] = {}

    def listen(self, thread: int, descriptor: int) -> None:
        self._bound.add(os.readlink(f"/proc/{thread}/fd/{descriptor}"))  # noqa: PTH115

    def bind(self, thread: int, descriptor: int, address: bytes) -> None:
        self.listen(thread, descriptor)
        if (family := _family(address)) in (socket.AF_INET, socket.AF_INET6):
            self._bound.add(f"port {_port(address)}")
        elif family == socket.AF_UNIX:
            self._bound.add(unix_name(address))

    def reach(self, thread: int, address: bytes, resolve: Resolve) -> bool:
        """Returns whether another's server on this machine may answer."""
        if (family := _family(address)) == socket.AF_UNIX:
            if (name := unix_name(address)).startswith("@"):
                self._unanswered[name] = name
                return name not in self._bound
            if not name.startswith(_HARMLESS) and not self._paths.is_made(real := resolve(name)):
                self._unanswered[real] = name
                return os.path.lexists(real)
        elif family in (socket.AF_INET, socket.AF_INET6):
            host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
            if port := _port(address):  # The C library tries port 0, to see which addresses have a route.
                return self._reach_port(thread, family, host, port)
        elif family not in (socket.AF_UNSPEC, socket.AF_NETLINK):
            self._others.add(f"a server of address family {family}")
        return False

    def others(self) -> set[str]:
        waited = self._unanswered.items()
        return self._others | {
            shown for name, shown in waited if name not in self._bound and not self._paths.is_made(name)
        }

    def _reach_port(self, thread: int, family: int, host: str, port: int) -> bool:
        shown = f"{host}:{port}" if family == socket.AF_INET else f"[{host}]:{port}"
        if shown in self._others or not _is_local(family, host):
            self._others.add(shown)
            return False
        if not (listening := _bound_to(port, thread)):
            self._unanswered[f"port {port}"] = shown
        elif not listening <= self._bound:
            self._others.add(shown)
        return shown in self._others


def unix_name(address: bytes) -> str:
    """Returns a socket's path, or its abstract name after an `@`. Any other kind of address has none."""
    if _family(address) != socket.AF_UNIX:
        return ""
    name = address[2:]
    return os.fsdecode(b"@" + name[1:].rstrip(b"\0") if name[:1] == b"\0" else name.partition(b"\0")[0])


def _family(address: bytes) -> int:
    return int(struct.unpack_from("=H", address)[0])


def _port(address: bytes) -> int:
    return int.from_bytes(address[2:4], "big")


def _is_local(family: int, host: str) -> bool:
    """Says whether it is an address of this machine. Binding to it sends nothing."""
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind((host, 0))
        return True
    return False


def _bound_to(port: int, thread: int) -> set[str]:
    tables = [Path(f"/proc/{thread}/net/{name}") for name in ("tcp", "tcp6", "udp", "udp6")]
    return {
        f"socket:[{inode}]"
        for table in filter(Path.exists, tables)
        for bound, peer, inode in _SOCKET.findall(table.read_text())
        if int(bound, 16) == port and (table.name.startswith("udp") or not int(peer, 16))
    }
