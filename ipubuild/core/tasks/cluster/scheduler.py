"""A connection to a Dask scheduler, on which no wait outlasts the scheduler."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

import distributed
from distributed.comm.addressing import parse_address

from ipubuild.core.errors import BuildError, prefixed

CONNECT_SECONDS = 10
SILENT_SECONDS = 30  # After which a scheduler counts as lost.
_LOOK_EVERY = 1
Workers = dict[str, dict[str, Any]]  # By address. Each has `nthreads` and `resources`.


class Scheduler:
    def __init__(self, address: str) -> None:
        self._address = address
        for name in "distributed", "distributed.client":  # Their tracebacks would hide our message.
            logging.getLogger(name).setLevel(logging.CRITICAL)
        with prefixed(f"Cannot use scheduler={address}", (OSError, ValueError, RuntimeError, TypeError)):
            if not address or parse_address(address)[0] not in ("tcp", "tls", "ws", "wss", "ucx"):
                raise ValueError("write it like tcp://HOST:8786.")
            client: Any = distributed.Client
            self._client = client(address, timeout=CONNECT_SECONDS, set_as_default=False)

    def workers(self) -> Workers:
        with self._reporting():
            if self._client.status != "running":
                raise OSError
            found = self._client.sync(self._client.scheduler.identity, callback_timeout=SILENT_SECONDS)
        return dict(found["workers"])

    def submit(self, function: Callable[..., Any], *arguments: Any, **where: Any) -> Any:
        with self._reporting():
            return self._client.submit(function, *arguments, pure=False, **where)

    def result(self, future: Any, meanwhile: Callable[[Workers], None] = lambda _: None) -> Any:
        """Dask gives the work of a worker that dies to another."""
        while not future.done():
            with self._reporting(), suppress(TimeoutError):
                future.exception(_LOOK_EVERY)
            if not future.done():
                meanwhile(self.workers())
        with self._reporting():
            if (error := future.exception(SILENT_SECONDS)) is None:
                return future.result(SILENT_SECONDS)
        if isinstance(error, BuildError):
            raise error
        if isinstance(error, distributed.KilledWorker):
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
