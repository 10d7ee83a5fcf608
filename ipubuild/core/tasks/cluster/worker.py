"""What a Dask worker does with an order. Its store and its remote are those of the place where it started."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from distributed import get_worker

from ipubuild.core.declare.project import Project
from ipubuild.core.engine.remote_execution import Order, Receipt, Refusal
from ipubuild.core.errors import BuildError
from ipubuild.core.events import Listener
from ipubuild.core.store.blobs import MissingBlob
from ipubuild.core.store.remote.backend import Fault
from ipubuild.core.tasks.context import Context, opened

_LOOK_EVERY = 0.2  # Seconds.


class _Warnings(Listener):
    def __init__(self) -> None:
        self.given: list[str] = []

    def warn(self, message: str) -> None:
        self.given.append(message)


def serve(order: Order) -> tuple[str, Receipt | BuildError, list[str]]:
    """The worker's address, the outcome, and any warnings."""
    warnings = _Warnings()
    outcome: Receipt | BuildError
    try:
        with (
            opened(Project(Path.cwd(), {}), warnings, jobs=1, always=order.is_forced) as context,
            _if_cancelled(context.engine.close),
        ):
            outcome = _serve(order, context)
    except MissingBlob:
        outcome = Refusal("its team cache does not have the inputs that were sent to this build's")
    except Fault as fault:
        outcome = Refusal(f"it cannot use its team cache: {fault}")
    except BuildError as error:
        outcome = error
    return get_worker().address, outcome, warnings.given


def _serve(order: Order, context: Context) -> Receipt:
    if not (remote := context.cache.remote):
        raise Refusal("it has no team cache. Start it with IPUBUILD_REMOTE set")
    remote.link.check(writing=True)
    if order.stage.pool not in context.cache.store.pools:  # One of the project's own.
        order = replace(order, stage=replace(order.stage, pool="program"))
    record = context.engine.serve(order).record
    if record.may_be_shared:
        remote.finish()
        remote.push(record)  # Even if this worker had it already. Unlike a build's upload, it must not fail.
    return Receipt(record.key, record.manifest, record.may_be_shared)


@contextmanager
def _if_cancelled(stop: Callable[[], None]) -> Iterator[None]:
    """Dask cannot end a thread, so the command of a build that has gone would go on holding its resource."""
    worker, is_over = get_worker(), threading.Event()
    task = worker.state.tasks[worker.get_current_task()]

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
