"""Runs a program under strace, and reads the system calls that strace wrote down."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from functools import lru_cache
from os import fsdecode
from pathlib import Path
from typing import NamedTuple

_CALLS = (
    "%file,?getdents,getdents64,fchdir,clone,?clone3,?fork,?vfork,connect,unshare,setns,open_by_handle_at"
)
_OPTIONS = (
    *("-f", "--seccomp-bpf", "-q", "-e", "signal=none"),
    # The program stays our child, and strace outlasts the SIGTERM that ends it.
    *("-D", "-I", "never"),
    # Each descriptor comes with its path, and each string is in hexadecimal, so no name can mislead a parser.
    *("-y", "-xx", "-s", "0", "-e", "verbose=?clone3,?openat2,connect"),
    # io_uring opens files with no system call. Programs do without it, as they must on older kernels.
    *("-e", f"trace={_CALLS},?io_uring_setup", "-e", "inject=?io_uring_setup:error=ENOSYS"),
)
_LINE = re.compile(r"(\d+) +(?:(\w+)\(|<\.\.\. (\w+) resumed>|\+\+\+ )(.*)")
_UNFINISHED = re.compile(r" <(?:unfinished|pid changed to \d+) \.\.\.>$")
_PATH = re.compile(r'(?:(?:^|, )(AT_FDCWD|-?\d+)(?:<([^>]*)>(?:\(deleted\))?)?, )?"([^"]*)"')
_DESCRIPTOR = re.compile(r"\d+<([^>]*)>")
_PATIENCE = 20  # Seconds, for a trial run.


class Unreadable(Exception):
    """The trace is not whole, or is not what strace is known to write."""


class Call(NamedTuple):
    pid: str
    name: str
    arguments: str
    result: str  # Empty, or "?", if the process never returned from it.

    @property
    def has_failed(self) -> bool:
        return self.result.startswith("-1")

    @property
    def has_succeeded(self) -> bool:
        return self.result[:1].isdigit()

    def paths(self, cwd: str) -> list[str]:
        """Each string among its arguments, as an absolute path. An empty one stays empty."""
        found = []
        for descriptor, folder, name in _PATH.findall(self.arguments):
            if (path := text(name)) and path[0] != "/":
                if descriptor and not folder and not self.has_failed:
                    raise Unreadable(f"{self.name} was given a folder that strace could not name")
                path = f"{text(folder) or cwd}/{path}"
            found.append(path)
        return found

    def strings(self) -> list[str]:
        return [text(name) for _, _, name in _PATH.findall(self.arguments)]


def descriptor_path(words: str) -> str:
    """The real path of the descriptor with which a call's arguments or its result begin, if it is known."""
    return text(found[1]) if (found := _DESCRIPTOR.match(words)) else ""


@lru_cache(1 << 14)
def text(escaped: str) -> str:
    try:
        return fsdecode(bytes.fromhex(escaped.replace("\\x", "")))
    except ValueError:
        raise Unreadable(f"strace wrote the string {escaped[:60]!r}") from None


def command(strace: str, trace: Path) -> list[str]:
    """The words to put before a program's."""
    return [strace, *_OPTIONS, "-o", str(trace), "--"]


def read(trace: Path) -> tuple[list[Call], str]:
    """The calls, in the order in which they began, and why there may have been more."""
    calls: list[Call] = []
    try:
        _read(trace, calls)
    except (Unreadable, OSError) as error:
        return calls, str(error)
    return calls, ""


def _read(trace: Path, calls: list[Call]) -> None:
    unfinished: dict[str, int] = {}
    ended = set()
    for line in trace.read_text("latin-1").splitlines():
        if not (found := _LINE.match(line)):
            raise Unreadable(f"strace wrote the line {line[:60]!r}")
        pid, name, resumed, rest = found.groups()
        arguments, equals, result = rest.rpartition(" = ")
        if name and equals:
            calls.append(Call(pid, name, arguments, result))
        elif name and _UNFINISHED.search(rest):
            unfinished[pid] = len(calls)
            calls.append(Call(pid, name, rest, ""))
        elif resumed and (at := unfinished.pop(pid, None)) is not None and calls[at].name == resumed:
            calls[at] = Call(pid, resumed, calls[at].arguments + arguments, result)
        elif name:
            raise Unreadable(f"strace wrote the line {line[:60]!r}")
        elif rest.startswith(("exited", "killed")):
            ended.add(pid)
    if not calls or calls[0].name != "execve" or calls[0].pid not in ended:
        raise Unreadable("its trace is cut short")


def find(environ: Mapping[str, str]) -> tuple[str, str]:
    """The path of an strace that has been seen to work here, or else why there is none."""
    if not (found := shutil.which("strace", path=environ.get("PATH"))):
        return "", "strace is not installed"
    strace = str(Path(found).absolute())
    try:
        with tempfile.NamedTemporaryFile() as trace:
            words = [*command(strace, Path(trace.name)), "/bin/sh", "-c", ": </"]
            said = subprocess.run(words, capture_output=True, timeout=_PATIENCE, env={}, cwd="/").stderr
            if said:
                return "", f"strace does not work here ({fsdecode(said).strip().splitlines()[-1]})"
            calls, fault = read(Path(trace.name))
            if fault or "/" not in (descriptor_path(call.result) for call in calls):
                return "", "strace does not report the files that are opened"
    except (OSError, subprocess.TimeoutExpired, Unreadable) as error:
        return "", f"strace does not work here ({error})"
    return strace, ""
