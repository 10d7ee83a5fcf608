"""The quick no-op. A build that leaves nothing to do saves all that it observed, in `build/.snapshots/`.

While all of that is as it was, the same command would find nothing to do, so it reads no rule and keys no
stage. This module is all that such a command imports, so it stays light. If only some stages' input files
have changed, the snapshot still vouches for the other stages: see engine/standing.py.
"""

import hashlib
import io
import json
import os
import pickle
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipubuild.core import globs, observed  # noqa: F401  # Each has probes that a snapshot may name.
from ipubuild.core.errors import BuildError
from ipubuild.core.files import write_atomically
from ipubuild.core.output import printable
from ipubuild.core.plugin.doit_internals import Invocation

if TYPE_CHECKING:
    from ipubuild.core.declare.target import Target

LAST_RUN = Path("build/last-run.json")
LIFETIME = 86400  # Seconds. A full build then sees to the store's daily collection.
_FOLDER = Path("build/.snapshots")
_LOADED = time.time_ns()


class Snapshot:
    def __init__(self, invocation: Invocation, targets: Sequence["Target"], compilers: Sequence[Any]) -> None:
        """Make it before any task is added to the command."""
        declared = {getattr(each, "name", ""): _digest_of_target(each) for each in targets}
        self.opaque = {name for name, digest in declared.items() if not digest}  # These may look at anything.
        command = [invocation.selection, sorted(invocation.variables.items())]
        process = [
            sys.executable,
            sys.version,
            sys.path,
            os.uname(),
            os.getuid(),
            os.getgid(),
            os.getgroups(),
        ]
        project = [Path.cwd(), invocation.outline(), declared, len(targets), list(map(type, compilers))]
        variables = sorted(item for item in os.environ.items() if item[0] not in observed.OF_THE_SHELL)
        self._given = _digest(ascii([command, process, project, variables]).encode())
        self._file = _FOLDER / _digest(ascii(command).encode())
        self._invocation = invocation
        # After an edit: what still holds, the stages whose input files do, and when a build last keyed all.
        self.notes: observed.Notes | None = None
        self.unedited: dict[str, list[Any]] = {}
        self._keyed_at: float | None = None
        self._old_keys: set[str] = set()

    def replay(self) -> bool:
        """If nothing has changed, says and writes what a full no-op would, and returns True."""
        started = time.monotonic()
        try:
            with self._file.open("rb") as file:
                given, checksum = file.readline().decode().split()
                keyed_at = os.fstat(file.fileno()).st_mtime
                if given != self._given or not 0 <= time.time() - keyed_at < LIFETIME:
                    return False
                body = file.read()
            if _digest(body) != checksum:
                return False
            noted, outputs, report = body.split(b"\n", 2)
            lines, count, notes = json.loads(noted)
            if (edited := observed.drop_changed(notes)) is None:
                return False
            if edited:
                pairs = zip(rows := json.loads(report)["stages"], json.loads(outputs), strict=False)
                self._old_keys = {row["key"] for row in rows}
                self.unedited = {row["name"]: [row, made] for row, made in pairs if row["name"] not in edited}
                self.notes, self._keyed_at = (notes, keyed_at) if self.unedited else (None, None)
                return False
            if not LAST_RUN.is_file() or LAST_RUN.read_bytes() != report:
                write_atomically(LAST_RUN, report.decode(), durable=False)
        except (OSError, ValueError, LookupError, BuildError):
            return False
        lines += [f"Stages: {count} kept, in {time.monotonic() - started:.2f} s."] if count else []
        print(printable("\n".join(lines)), file=self._invocation.stream(), flush=True)
        return True

    def save(self, said: list[str], report: dict[str, Any], outputs: list[Any]) -> None:
        """A no-op prints `said`, and writes `report`. Given their `outputs`, stages can outlast an edit."""
        _observe_own_code()
        observed.is_dir(LAST_RUN.parent)
        if (notes := observed.notes()) is None:
            return
        observed.stop_renewing(self._old_keys - {row["key"] for row in report["stages"]})
        lines = [said, len(report["stages"]), notes], outputs, report
        body = "".join(f"{json.dumps(line)}\n" for line in lines)
        with suppress(BuildError, OSError):
            write_atomically(_FOLDER / ".gitignore", "*\n", durable=False)  # build/ may hold sources too.
            write_atomically(self._file, f"{self._given} {_digest(body.encode())}\n{body}", durable=False)
            if self._keyed_at:  # Or what no stage needs any more would pile up.
                os.utime(self._file, (self._keyed_at, self._keyed_at))
            for other in _FOLDER.iterdir():
                if time.time() - other.stat().st_mtime > LIFETIME:
                    other.unlink()


def _observe_own_code() -> None:
    """A file that changed since ipubuild was loaded may not be the code that ran."""
    observed.names(".", "*.py")  # A new one may hide a module of Python's.
    for module in list(sys.modules.values()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            with suppress(OSError):
                if observed.stat(file).st_ctime_ns > _LOADED:
                    observed.give_up()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _digest_of_target(target: "Target") -> str:
    """Returns "" unless it is plain data, as a user's function or class may depend on anything."""
    with suppress(pickle.PicklingError, TypeError, AttributeError, RecursionError):
        _PlainPickler(stream := io.BytesIO()).dump(target)
        return _digest(stream.getvalue())
    return ""


class _PlainPickler(pickle.Pickler):
    """Its bytes are only ever hashed."""

    def reducer_override(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        if not kind.__module__.startswith(("ipubuild.core.declare.", "pathlib")):
            raise pickle.PicklingError
        return NotImplemented
