"""A request, its reply, and what a Dask worker does between the two."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from ipubuild.core.declare.project import Project
from ipubuild.core.errors import BuildError
from ipubuild.core.events import Listener
from ipubuild.core.tasks.context import Context, opened

T = TypeVar("T")
_LOOK_EVERY = 0.2  # Seconds.


@dataclass(frozen=True)
class Request(Generic[T]):
    name: str
    serve: Callable[[Context], T]  # It is pickled. It raises Refusal if another worker should be asked.
    resource: str | None = None  # The worker must have it, and holds it meanwhile.
    is_forced: bool = False
    trusted: tuple[str, ...] = ()  # The keys that the build believes, in place of the worker's own list.


class Reply(NamedTuple, Generic[T]):
    worker: str
    outcome: T | BuildError
    warnings: list[str]


class _Warnings(Listener):
    def __init__(self) -> None:
        self.given: list[str] = []

    def warn(self, message: str) -> None:
        self.given.append(message)


def serve(request: Request[T]) -> Reply[T]:
    """Serves it with the store and the remote of the folder and environment in which the worker started."""
    from distributed import get_worker

    worker, warnings = get_worker(), _Warnings()
    outcome: T | BuildError
    try:
        with (
            opened(
                Project(Path.cwd(), {}), warnings, jobs=1, always=request.is_forced, trusted=request.trusted
            ) as context,
            _if_cancelled(worker, context.engine.close),
        ):
            outcome = request.serve(context)
    except BuildError as error:
        outcome = error
    return Reply(worker.address, outcome, warnings.given)


@contextmanager
def _if_cancelled(worker: Any, stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` if the client or the worker goes. Dask cannot end a thread, nor free what it holds."""
    task, is_over = worker.state.tasks[worker.get_current_task()], threading.Event()

    def look() -> None:
        while not is_over.wait(_LOOK_EVERY):
            if task.state == "cancelled" or worker.status.name.startswith("clos"):
                stop()
                return

    (thread := threading.Thread(target=look, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
