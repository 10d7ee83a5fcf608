"""A connection to a Dask scheduler, on which no wait outlasts the scheduler."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.tasks.cluster.worker import Reply, Request, T, serve

CONNECT_SECONDS = 10
SILENT_SECONDS = 30  # After which a scheduler counts as lost.
_LOOK_EVERY = 1
_SCHEMES = ("tcp", "tls", "ws", "wss", "ucx")
Workers = dict[str, dict[str, Any]]  # By address. Each has `nthreads` and `resources`.


class Scheduler:
    def __init__(self, address: str) -> None:
        if not find_spec("distributed"):
            raise BuildError("scheduler= needs Dask. Install it with: pip install distributed")
        self._address, self._dask = address, import_module("distributed")
        for name in "distributed", "distributed.client":  # Their tracebacks would hide our message.
            logging.getLogger(name).setLevel(logging.CRITICAL)
        with prefixed(f"Cannot use scheduler={address}", (OSError, ValueError, RuntimeError, TypeError)):
            if not address or self._dask.comm.parse_address(address)[0] not in _SCHEMES:
                raise ValueError("write it like tcp://HOST:8786.")
            self._client = self._dask.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)

    def workers(self) -> Workers:
        with self._reporting():
            if self._client.status != "running":
                raise OSError
            found = self._client.sync(self._client.scheduler.identity, callback_timeout=SILENT_SECONDS)
        return dict(found["workers"])

    def send(
        self, request: Request[T], allowed: list[str], meanwhile: Callable[[Workers], None]
    ) -> Reply[T] | None:
        """Waits for a reply, and calls `meanwhile` each second. If a worker dies, Dask asks another.

        If `allowed` names workers, only they are asked, and the reply is None once they have all gone.
        """
        where = {"workers": allowed or None, "resources": request.resource and {request.resource: 1}}
        with self._reporting():
            future = self._client.submit(serve, request, pure=False, **where)
        while not future.done():
            with self._reporting(), suppress(TimeoutError):
                future.exception(_LOOK_EVERY)
            if not future.done():
                workers = self.workers()
                if allowed and workers.keys().isdisjoint(allowed):
                    return None
                meanwhile(workers)
        with self._reporting():
            if (error := future.exception(SILENT_SECONDS)) is None:
                return Reply(*future.result(SILENT_SECONDS))
        if isinstance(error, self._dask.KilledWorker):
            raise BuildError("The cluster gave it to several workers in turn, and each was lost.")
        raise BuildError(f"The cluster failed: {error!r}. Do all its machines have this ipubuild?")

    def close(self) -> None:
        with suppress(OSError):
            self._client.close(timeout=2)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A closed client raises a bare one in some versions.
            if self._client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise BuildError(
                f"The scheduler at {self._address} was lost. Run this again to go on from here."
            ) from None
