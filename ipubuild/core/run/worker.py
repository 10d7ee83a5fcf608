"""Calls a stage's function, inside the process that was forked for it."""

import dataclasses
import inspect
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
import typing
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipubuild.core.declare import results
from ipubuild.core.declare.results import Verdict
from ipubuild.core.errors import BuildError, Infeasible, prefixed
from ipubuild.core.key.content import date_alike
from ipubuild.core.masking import SHORT, Mask
from ipubuild.core.run import values, variables
from ipubuild.core.run.environment import UMASK
from ipubuild.core.run.protocol import Killed, Request, Result, Room, ending
from ipubuild.core.store.blob import Blob
from ipubuild.core.store.blobs import CANNOT_WRITE, Blobs, MissingBlob
from ipubuild.core.trace import messages

if TYPE_CHECKING:
    from ipubuild.core.run.imports import Imports

REPORT_EVERY = 0.1
STOPPING = (signal.SIGTERM, signal.SIGINT)


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM or SIGINT, so that the stage's `finally` blocks run."""


class Interrupts:
    """Remembers a signal to stop, although the function catches the exception or has a handler of its own."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._pipe, arrivals = os.pipe()
        for end in self._pipe, arrivals:
            os.set_blocking(end, False)
        signal.set_wakeup_fd(arrivals, warn_on_full_buffer=False)
        for number in STOPPING:
            signal.signal(number, self._stop)
        os.register_at_fork(after_in_child=self._forget)

    def first(self) -> int | None:
        with suppress(BlockingIOError):
            self._received += os.read(self._pipe, 1 << 16)
        return next((number for number in self._received if number in STOPPING), None)

    def _stop(self, number: int, _: object) -> None:
        self._received.append(number)
        if len(self._received) == 1:
            raise Terminated

    def _forget(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in STOPPING:
            signal.signal(number, signal.SIG_DFL)


def work(imports: "Imports", message: bytes, connection: Connection) -> None:
    interrupts = Interrupts()
    request: Request = pickle.loads(message)
    sending, mask = threading.Lock(), request.room.mask
    last_report = 0.0

    def report(done: float, total: float, what: str) -> None:
        nonlocal last_report
        with sending, suppress(ConnectionError):  # If the build has gone, SIGTERM is on its way.
            if time.monotonic() - last_report > REPORT_EVERY:
                last_report = time.monotonic()
                connection.send(("progress", (float(done), float(total), mask(str(what)))))

    results.listeners.append(report)
    reply = _reply(imports, request)
    if number := interrupts.first():
        reply = Killed(f"Its process {ending(-number)}.")
    sys.stdout.flush()
    sys.stderr.flush()
    with sending:
        results.listeners.clear()
        connection.send(("reply", reply))


def _reply(imports: "Imports", request: Request) -> Result | Exception:
    try:
        enter(request.room)
        _log_to(request.room.log)
        result = call(request)
        if faults := imports.faults():
            return BuildError(request.room.mask(" ".join(faults)))
        return result
    except MissingBlob as missing:
        return missing
    except Infeasible as error:  # The build imports no stage's code, so it gets a type that it has.
        plain = Infeasible(request.room.mask(str(error)))
        plain.facts = error.facts
        return plain
    except BuildError as error:
        return BuildError(request.room.mask(str(error)))
    except BaseException as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not _is_ours(each.filename)]
        lines = [*traceback.format_exception_only(error), *traceback.format_list(frames)]
        return BuildError(request.room.mask("".join(lines).rstrip()))


def _is_ours(file: str) -> bool:
    """Whether a frame only leads to the stage's code."""
    return file.startswith(f"{Path(__file__).parent}/") or "importlib" in file


def enter(room: Room) -> None:
    os.chdir(room.work)
    os.umask(UMASK)
    os.environ["PWD"] = str(room.work)
    tempfile.tempdir = os.environ["TMPDIR"] = str(room.temporary)
    variables.offer("HOME", str(room.temporary))


def _log_to(file: Path) -> None:
    with file.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def call(request: Request) -> Result:
    room = request.room
    blobs = Blobs(request.lease, [room.work, room.temporary])
    function = values.function_named(request.function)
    messages.tell(messages.IMPORTED)
    try:
        inspect.signature(function).bind(**request.inputs, **request.memos)
    except TypeError as error:
        raise BuildError(f"The arguments do not fit {request.function}: {error}.") from None
    with prefixed(f"The annotations of {request.function} are needed when it runs", NameError):
        hints = typing.get_type_hints(function)
    arguments = {
        name: values.load(value, hints.get(name, Any), blobs, room.temporary, name)
        for name, value in request.inputs.items()
    }
    date_alike(room.temporary, room.time)
    kept = {name: _recalled(blob, blobs) for name, (_, blob) in request.memos.items()}
    memos = {name: results.Memo(request.memos[name][0], data=data) for name, data in kept.items()}
    result = function(**arguments, **memos)
    del arguments
    if isinstance(result, Verdict) and isinstance(result.summary, str):
        result = dataclasses.replace(result, summary=_for_the_team(result.summary, request))
    with prefixed(CANNOT_WRITE, OSError):
        outputs = values.save(result, hints.get("return", Any), blobs, 2 if request.split else 0)
        changed = {name: blobs.put(memo.data) for name, memo in memos.items() if memo.data != kept[name]}
    warning = room.mask("\n".join(results.warnings))
    passed, text = (bool(result.passed), result.summary) if isinstance(result, Verdict) else (None, warning)
    return Result(outputs, passed, text, room.mask("; ".join(results.notes)), changed, results.figures)


def _for_the_team(summary: str, request: Request) -> str:
    """A verdict's summary is part of its output, so it cannot be masked afterwards."""
    asked = {name: text for name, text in variables.asked().items() if len(text) >= SHORT and text[0] != "/"}
    return Mask({**asked, **request.private})(summary)


def _recalled(blob: Blob | None, blobs: Blobs) -> bytes:
    with suppress(MissingBlob):
        return blobs.read(blob) if blob else b""
    return b""
