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
from ipubuild.core.run import values
from ipubuild.core.run.protocol import Killed, Request, Result, Room, ending
from ipubuild.core.store.blob import Blob
from ipubuild.core.store.blobs import CANNOT_WRITE, Blobs, MissingBlob

if TYPE_CHECKING:
    from ipubuild.core.run.guard import Guard

REPORT_EVERY = 0.1


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that the stage's `finally` blocks run."""


def work(guard: "Guard", message: bytes, connection: Connection) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, _terminate)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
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
    reply = _reply(guard, request)
    sys.stdout.flush()
    sys.stderr.flush()
    with sending:
        results.listeners.clear()
        connection.send(("reply", reply))


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise Terminated


def _reply(guard: "Guard", request: Request) -> Result | Exception:
    try:
        guard.watch(request.watched, request.allowed)
        _enter(request.room)
        result = call(request)
        if faults := guard.faults():
            return BuildError(request.room.mask(" ".join(faults)))
        return dataclasses.replace(result, observations=guard.observations())
    except Terminated:
        return Killed(f"Its process {ending(-signal.SIGTERM)}.")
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


def _enter(room: Room) -> None:
    os.chdir(room.work)
    tempfile.tempdir = os.environ["TMPDIR"] = str(room.temporary)
    with room.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def call(request: Request) -> Result:
    blobs = Blobs(request.lease)
    function = values.function_named(request.function)
    try:
        inspect.signature(function).bind(**request.inputs, **request.memos)
    except TypeError as error:
        raise BuildError(f"The arguments do not fit {request.function}: {error}.") from None
    with prefixed(f"The annotations of {request.function} are needed when it runs", NameError):
        hints = typing.get_type_hints(function)
    arguments = {
        name: values.load(value, hints.get(name, Any), blobs, request.room.temporary, name)
        for name, value in request.inputs.items()
    }
    kept = {name: _recalled(blob, blobs) for name, (_, blob) in request.memos.items()}
    memos = {name: results.Memo(request.memos[name][0], data=data) for name, data in kept.items()}
    result = function(**arguments, **memos)
    del arguments
    if isinstance(result, Verdict) and isinstance(result.summary, str):
        result = dataclasses.replace(result, summary=request.room.mask(result.summary))
    with prefixed(CANNOT_WRITE, OSError):
        outputs = values.save(result, hints.get("return", Any), blobs, 2 if request.split else 0)
        changed = {name: blobs.put(memo.data) for name, memo in memos.items() if memo.data != kept[name]}
    warning = request.room.mask("\n".join(results.warnings))
    passed, text = (bool(result.passed), result.summary) if isinstance(result, Verdict) else (None, warning)
    return Result(outputs, 0, passed, text, request.room.mask("; ".join(results.notes)), changed)


def _recalled(blob: Blob | None, blobs: Blobs) -> bytes:
    with suppress(MissingBlob):
        return blobs.read(blob) if blob else b""
    return b""
