"""The kernel loads a program's interpreter with no system call, so a trace does not show it."""

import io
import os
import struct
import sys
from functools import cache
from pathlib import Path

_PT_INTERP = 3
_ELF = b"\x7fELF"


def interpreter_of(program: str) -> str | None:
    """What its `#!` line or its ELF header names: "" if nothing, and None if it is for another processor."""
    with io.FileIO(program) as file:
        head = file.read(256)
        if head.startswith(b"#!"):
            return os.fsdecode(b"".join(head[2:].partition(b"\n")[0].split()[:1]))
        if not head.startswith(_ELF):
            return ""
        if _machine(head) != _own_machine():
            return None
        # The file's header says where the segments are listed, each with a type, a place and a size.
        header, segment = ("=32xQ14xHH", "=I4xQ16xQ") if head[4] == 2 else ("=28xI10xHH", "=II8xI")
        table, size, count = struct.unpack_from(header, head)
        for number in range(count):
            file.seek(table + number * size)
            kind, start, length = struct.unpack_from(segment, file.read(size))
            if kind == _PT_INTERP:
                file.seek(start)
                return os.fsdecode(file.read(min(length, 4096)).partition(b"\0")[0])
    return ""


def _machine(head: bytes) -> bytes:
    return head[18:20]


@cache
def _own_machine() -> bytes:
    """Another's programs run under an emulator, which the kernel chooses."""
    with Path(sys.executable).open("rb") as file:
        return _machine(file.read(20))
