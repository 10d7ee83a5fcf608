"""The one place where a build looks at the world outside its process, so that it can note all that it saw.

Reading rules, keying, lookup and delivery ask these functions, and never the operating system. A file may be
read directly once `stat` has been asked about it. If every answer is the same later, so is the build.
tests/plugin/test_snapshot.py has the kernel check that nothing goes round them.

An answer concerns the whole build, unless it was asked for `apart`, on behalf of certain stages.
"""

import fnmatch
import os
import stat as modes
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Name = str | Path
Answers = dict[str, str]  # By the name of a probe and its arguments, with null characters between.
Notes = dict[str, tuple[dict[str, None], Answers]]  # For each part: the stages that read it, and its answers.
WHOLE = ""  # The part that every stage reads.
_UNNOTED = "*"  # In place of a part, for questions that only lead to the answer to another.
SECOND = 10**9
OF_THE_SHELL = ("OLDPWD", "SHLVL", "_")  # A snapshot holds to all variables but these, which never stay.

_probes: dict[str, tuple[Callable[..., Any], Callable[[Any], str]]] = {}
_notes: Notes | None = None
_part = ContextVar("part", default=WHOLE)


def begin(standing: Notes | None = None) -> None:
    """`standing` is what an earlier build noted, as far as that still holds."""
    global _notes
    _notes = standing or {WHOLE: ({}, {})}


def give_up() -> None:
    """The build has seen something that cannot be asked for again, or that may change unnoticed."""
    global _notes
    _notes = None


def notes() -> Notes | None:
    """Returns all that was noted since `begin`, or None if that does not tell the whole story."""
    return _notes


@contextmanager
def apart(part: str, reader: str) -> Iterator[None]:
    """What is asked meanwhile concerns only the stages that enter this part. No other may use the answers.

    A `reader` is a stage's name. Without one, the answers concern the whole build.
    """
    part = part if reader else WHOLE
    if (noted := _notes) is not None:
        noted.setdefault(part, ({}, {}))[0][reader] = None
    token = _part.set(part)
    try:
        yield
    finally:
        _part.reset(token)


def drop_changed(noted: Notes) -> set[str] | None:
    """Removes the parts that no longer hold, and returns their readers. None stands for every stage."""
    if not _still_hold(noted[WHOLE][1]):
        return None
    changed = [part for part, (_, answers) in noted.items() if part != WHOLE and not _still_hold(answers)]
    return {reader for part in changed for reader in noted.pop(part)[0]}


def _still_hold(answers: Answers) -> bool:
    for question, answer in answers.items():
        name, *arguments = question.split("\0")
        ask, describe = _probes[name]
        try:
            if describe(ask(*arguments)) != answer:
                return False
        except (OSError, ValueError) as error:
            if _failure(error) != answer:
                return False
    return True


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} {status.st_dev}"


def tick(status: os.stat_result) -> int:
    """For how many nanoseconds after a change another could leave the same times on the file."""
    return 2 * SECOND if status.st_ctime_ns % SECOND == 0 else SECOND // 20


def is_settled(status: os.stat_result) -> bool:
    """Whether any change from now on must give another stamp."""
    return time.time_ns() - status.st_ctime_ns > tick(status)


def _note(question: tuple[str, ...], answer: str) -> None:
    if (noted := _notes) is None or _part.get() == _UNNOTED:
        return
    text = "\0".join(question)
    if text.count("\0") >= len(question) or noted[_part.get()][1].setdefault(text, answer) != answer:
        give_up()


def _failure(error: Exception) -> str:
    return f"error {getattr(error, 'errno', '')}"


def _probe(name: str, ask: Callable[..., T], describe: Callable[[T], str] = ascii) -> Callable[..., T]:
    """Returns `ask`, made to note each answer. Its arguments are texts or paths."""
    _probes[name] = ask, describe

    @wraps(ask)
    def noting(*arguments: Name) -> T:
        if _notes is None:
            return ask(*arguments)
        question = (name, *map(str, arguments))
        try:
            answer = ask(*question[1:])
        except (OSError, ValueError) as error:
            _note(question, _failure(error))
            raise
        _note(question, describe(answer))
        return answer

    return noting


def as_one(name: str, search: Callable[..., T]) -> Callable[..., T]:
    """Returns a probe for which only the answer counts, and none of the questions that lead to it."""

    def quietly(*arguments: Name) -> T:
        token = _part.set(_UNNOTED)
        try:
            return search(*arguments)
        finally:
            _part.reset(token)

    return _probe(name, quietly)


def _status(status: os.stat_result) -> str:
    """A folder's times are left out, as `entries` tells of what it holds."""
    if modes.S_ISDIR(status.st_mode):
        return f"{status.st_mode} {status.st_uid} {status.st_gid}"
    return f"{status.st_mode} {stamp_of(status)}"


def _entries(folder: Name) -> dict[str, str]:
    with os.scandir(folder) as listing:
        kinds = {
            each.name: "link" if each.is_symlink() else "folder" if each.is_dir() else "file"
            for each in listing
        }
    return dict(sorted(kinds.items()))


def _names(folder: Name, pattern: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return sorted(fnmatch.filter(os.listdir(folder), pattern))  # noqa: PTH208
    return []


def _which(program: str, path: Name) -> str | None:
    import shutil

    return shutil.which(program, path=path)


def _module(name: str, first: Name = "") -> list[str] | None:
    from importlib.machinery import PathFinder
    from importlib.util import find_spec

    # Not by way of sys.modules, which may hold a namesake from another project.
    spec = PathFinder.find_spec(name, [str(first), *sys.path]) if first else None
    if spec is None or (spec.origin is None and name == "ipubuild"):
        spec = find_spec(name) or spec
    return list(spec.submodule_search_locations or [spec.origin or ""]) if spec else None


def _home(user: str = "") -> str | None:
    """That in the list of users, which Java and ssh ask whatever HOME says."""
    import pwd

    with suppress(KeyError):
        return (pwd.getpwnam(user) if user else pwd.getpwuid(os.getuid())).pw_dir
    return None


def _processor() -> list[str]:
    fields = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part")
    with suppress(FileNotFoundError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return sorted({line for line in lines if line.partition(":")[0].rstrip() in fields})
    return []


def _checksum(path: str) -> int:
    try:
        total, descriptor = 0, os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return 0
    try:
        while chunk := os.read(descriptor, 1 << 16):
            total = zlib.crc32(chunk, total)
        return total
    finally:
        os.close(descriptor)


_lstat = _probe("lstat", os.lstat, _status)
_followed = _probe("stat", os.stat, _status)
_delivered = _probe("delivered", os.lstat, _status)
_variable = _probe("variable", os.getenv)
_probe("stored", _checksum)
readlink: Callable[[Name], str] = _probe("readlink", os.readlink)
is_link: Callable[[Name], bool] = _probe("link", os.path.islink)  # No edit to a file changes the answer.
real: Callable[[Name], str] = _probe("real", os.path.realpath)
entries = _probe("entries", _entries)  # For each name in a folder: "link", "folder" or "file".
names = _probe("names", _names)  # Those in a folder that match a pattern.
which = _probe("which", _which)
module = _probe("module", _module)  # Where a top-level module or package is, trying one more folder first.
home = _probe("home", _home)  # As the list of users has it.
processor = _probe("processor", _processor)  # The lines that give its model and its features.
renew = _probe("renew", os.utime)  # Dates a file of the store now, as its last use.


def lstat(path: Name) -> os.stat_result:
    return _settled(_lstat(path))


def stat(path: Name) -> os.stat_result:
    return _settled(_followed(path) if modes.S_ISLNK((status := _lstat(path)).st_mode) else status)


def _settled(status: os.stat_result) -> os.stat_result:
    if _notes is not None and modes.S_ISREG(status.st_mode) and not is_settled(status):
        give_up()
    return status


def variable(name: str) -> None:
    """Notes that a key has it."""
    if name in OF_THE_SHELL:
        _variable(name)


def delivered(path: Name) -> os.stat_result:
    """As `lstat`, for a path that this build may write. Only the latest answer counts."""
    forget("delivered", path)
    return _delivered(path)


def stored(path: Name, data: bytes) -> None:
    """Notes what a record or a note of the store holds. One that is absent holds nothing."""
    if _notes is not None:
        _note(("stored", str(path)), ascii(zlib.crc32(data)))


def forget(probe: str, path: Name) -> None:
    """The build has changed it, so an earlier answer no longer counts."""
    if (noted := _notes) is not None:
        noted[_part.get()][1].pop(f"{probe}\0{path}", None)


def stop_renewing(names: set[str]) -> None:
    """These files of the store are no longer in use."""
    if names and (noted := _notes) is not None:
        answers = noted[WHOLE][1]
        for question in [
            each for each in answers if each.startswith("renew") and each.rpartition("/")[2] in names
        ]:
            del answers[question]


def mode(look: Callable[[Name], os.stat_result], path: Name) -> int:
    """It is 0 if nothing can be seen there."""
    try:
        return look(path).st_mode
    except (OSError, ValueError):
        return 0


def exists(path: Name) -> bool:
    return bool(mode(stat, path))


def lexists(path: Name) -> bool:
    return bool(mode(lstat, path))


def is_file(path: Name) -> bool:
    return modes.S_ISREG(mode(stat, path))


def is_dir(path: Name) -> bool:
    return modes.S_ISDIR(mode(stat, path))


def resolved(path: Name) -> Path:
    return Path(real(path))
