"""Has the workers of a cluster serve requests, and decides what follows a refusal."""

import threading
from collections.abc import Callable

from ipubuild.core.engine.remote_execution import Refusal, RunFailed
from ipubuild.core.errors import BuildError
from ipubuild.core.events import Listener
from ipubuild.core.tasks.cluster.scheduler import Scheduler, Workers
from ipubuild.core.tasks.cluster.worker import Reply, Request, T


class Client:
    """Any thread may use it. It connects on first use, so a build with nothing to run needs no scheduler."""

    def __init__(self, address: str, listener: Listener) -> None:
        self._address, self._listener = address, listener
        self._scheduler: Scheduler | BuildError | None = None
        self._connecting = threading.Lock()
        self._said: set[str] = set()

    def ask(self, request: Request[T], check: Callable[[T], None] = lambda _: None) -> tuple[T, str]:
        """Returns a worker's answer and its address. A Refusal, from it or from `check`, tries another."""
        refused: dict[str, str] = {}
        while True:
            if not (reply := self._send(request, refused)):
                continue
            worker, outcome, warnings = reply
            for warning in warnings:
                self._once(self._listener.warn, f"on {worker}: {warning}")
            try:
                if isinstance(outcome, BuildError):
                    raise outcome
                check(outcome)
                return outcome, worker
            except Refusal as refusal:
                refused[worker] = f"Refused the worker at {worker}: {refusal}."
                if not _able(self.connect().workers(), request.resource, refused):
                    raise BuildError("\n".join([*refused.values(), "No other worker can run it."])) from None
                self._once(self._listener.warn, refused[worker])
            except BuildError as error:
                raise RunFailed(f"On {worker}: {error}") from None

    def connect(self) -> Scheduler:
        with self._connecting:
            if self._scheduler is None:
                try:
                    self._scheduler = Scheduler(self._address)
                except BuildError as error:  # The other requests need not wait as long for the same answer.
                    self._scheduler = error
            if isinstance(self._scheduler, BuildError):
                raise BuildError(str(self._scheduler))
            return self._scheduler

    def close(self) -> None:
        """Disconnects, which cancels the requests that are under way."""
        if self._scheduler and not isinstance(self._scheduler, BuildError):
            self._scheduler.close()

    def _send(self, request: Request[T], refused: dict[str, str]) -> Reply[T] | None:
        scheduler, resource = self.connect(), request.resource
        allowed = _able(scheduler.workers(), resource, refused) if refused else []

        def meanwhile(workers: Workers) -> None:
            if not _able(workers, resource, refused):
                which = f" that has the resource {resource} (dask worker --resources {resource}=1)"
                wait = f"wait  {request.name}: for a worker{which * bool(resource)}"
                self._once(self._listener.remark, wait)

        return scheduler.send(request, allowed, meanwhile)

    def _once(self, say: Callable[[str], None], text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)


def _able(workers: Workers, resource: str | None, refused: dict[str, str]) -> list[str]:
    return [
        address
        for address, worker in workers.items()
        if address not in refused and (not resource or worker["resources"].get(resource, 0) >= 1)
    ]
