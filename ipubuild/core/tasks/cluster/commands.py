"""Runs a build's shared commands on the workers of a cluster."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ipubuild.core.engine.remote_execution import Order, Receipt, Refusal
from ipubuild.core.store.blobs import MissingBlob
from ipubuild.core.store.remote.backend import Fault
from ipubuild.core.tasks.cluster.client import Client
from ipubuild.core.tasks.cluster.worker import Request
from ipubuild.core.tasks.context import Context


class Cluster(Client):
    def run(self, order: Order, check: Callable[[Receipt], None]) -> tuple[Receipt, str]:
        stage = order.stage
        return self.ask(
            Request(stage.name, partial(_serve, order), stage.exclusive, order.is_forced, order.trusted),
            check,
        )


def _serve(order: Order, context: Context) -> Receipt:
    if not (remote := context.cache.remote):
        raise Refusal("it has no team cache. Start it with IPUBUILD_REMOTE set")
    if order.stage.pool not in context.cache.store.pools:  # One of the project's own.
        order = replace(order, stage=replace(order.stage, pool="program"))
    try:
        remote.link.check(writing=True)
        remote.results.revocations()  # Its own store may hold a result that the build would not take.
        context.engine.consult_team()
        record = context.engine.serve(order).record
        if record.may_be_shared:
            remote.finish()
            remote.push(record)  # Even if this worker had it already. Unlike an upload, it must not fail.
    except MissingBlob:
        raise Refusal("its team cache does not have the inputs that were sent to this build's") from None
    except Fault as fault:
        raise Refusal(f"it cannot use its team cache: {fault}") from None
    return Receipt(record.key, record.manifest, record.may_be_shared)
