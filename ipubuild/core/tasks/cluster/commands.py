"""Sends a build's shared commands to the workers of a cluster."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ipubuild.core.engine.remote_execution import Order, Receipt, Refusal, RunFailed
from ipubuild.core.errors import BuildError
from ipubuild.core.events import Listener
from ipubuild.core.tasks.cluster import require_dask

if TYPE_CHECKING:
    from ipubuild.core.tasks.cluster.scheduler import Scheduler, Workers


class _Stranded(Exception):
    """Every worker that an order was confined to has gone."""


class Cluster:
    """It connects for the first order, so a build that has nothing to run needs no scheduler."""

    def __init__(self, address: str, listener: Listener) -> None:
        self._address, self._listener = address, listener
        self._scheduler: Scheduler | BuildError | None = None
        self._connecting = threading.Lock()
        self._said: set[str] = set()

    def run(self, order: Order, check: Callable[[Receipt], None]) -> tuple[Receipt, str]:
        refused: dict[str, str] = {}
        while True:
            try:
                worker, outcome = self._ask(order, refused)
            except _Stranded:
                continue
            try:
                if isinstance(outcome, BuildError):
                    raise outcome
                check(outcome)
                return outcome, worker
            except Refusal as refusal:
                refused[worker] = f"Refused the worker at {worker}: {refusal}."
                if self._able(order, self.connect().workers(), refused):
                    self._once(self._listener.warn, refused[worker])
                else:
                    raise BuildError("\n".join([*refused.values(), "No other worker can run it."])) from None
            except BuildError as error:
                raise RunFailed(f"On {worker}: {error}") from None

    def close(self) -> None:
        if self._scheduler and not isinstance(self._scheduler, BuildError):
            self._scheduler.close()

    def _ask(self, order: Order, refused: dict[str, str]) -> tuple[str, Receipt | BuildError]:
        from ipubuild.core.tasks.cluster.worker import serve

        scheduler, resource = self.connect(), order.stage.exclusive
        allowed = self._able(order, scheduler.workers(), refused) if refused else []

        def meanwhile(workers: "Workers") -> None:
            if allowed and workers.keys().isdisjoint(allowed):
                raise _Stranded
            if not self._able(order, workers, refused):
                which = f" that has the resource {resource} (dask worker --resources {resource}=1)"
                self._once(
                    self._listener.remark, f"wait  {order.stage.name}: for a worker{which * bool(resource)}"
                )

        future = scheduler.submit(serve, order, workers=allowed or None, resources=resource and {resource: 1})
        worker, outcome, warnings = scheduler.result(future, meanwhile)
        for warning in warnings:
            self._once(self._listener.warn, f"on {worker}: {warning}")
        return worker, outcome

    def _able(self, order: Order, workers: "Workers", refused: dict[str, str]) -> list[str]:
        resource = order.stage.exclusive
        return [
            address
            for address, worker in workers.items()
            if address not in refused and (not resource or worker["resources"].get(resource, 0) >= 1)
        ]

    def connect(self) -> "Scheduler":
        with self._connecting:
            if self._scheduler is None:
                require_dask()
                from ipubuild.core.tasks.cluster.scheduler import Scheduler

                try:
                    self._scheduler = Scheduler(self._address)
                except BuildError as error:  # The other stages need not wait as long for the same answer.
                    self._scheduler = error
            if isinstance(self._scheduler, BuildError):
                raise BuildError(str(self._scheduler))
            return self._scheduler

    def _once(self, say: Callable[[str], None], text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)
