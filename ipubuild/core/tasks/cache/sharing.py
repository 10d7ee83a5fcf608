"""The tasks that look after the remote. Unlike a build, they fail on a fault."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rich.filesize import decimal

from ipubuild.core.engine import unshared
from ipubuild.core.engine.policy import PULL
from ipubuild.core.errors import BuildError
from ipubuild.core.store import leads
from ipubuild.core.store.blob import Blob, Key, leaves
from ipubuild.core.store.cache import Cache
from ipubuild.core.store.policy import Budget
from ipubuild.core.store.remote import upkeep
from ipubuild.core.store.remote.backend import Fault
from ipubuild.core.store.remote.choice import Checkout, is_offered
from ipubuild.core.store.remote.remote import Remote
from ipubuild.core.tasks.context import Context
from ipubuild.core.units import AGES, SIZES, quantity


def push(context: Context) -> None:
    cache, store = context.cache, context.cache.store
    with required_remote(context) as remote:
        remote.results.revocations()
        remote.link.check(writing=True)
        forecast = context.engine.forecast("nothing")
        stages = forecast.stages([target.nodes() for target in context.project.targets(context.say)])
        private = {stage for stage in stages if not cache.remote_for(stage.pool, stage.shared)}
        current = {key: not private.issuperset(users) for key, users in forecast.keys.items()}
        checkout = Checkout(context.engine.history.checkout, current, {stage.name for stage in private})
        names = {done.key: stage.name for stage, done in forecast.hits.items() if stage not in private}

        def send(entry: tuple[Key, str]) -> str | None:
            key, pool = entry
            store.lease.hold([key])
            if not (record := store.records.find(key, pool)) or not is_offered(record, checkout):
                return None
            outcome = remote.push(record, names.get(key, ""))
            return None if leads.is_lead(record) else outcome

        files = [path for path in store.records.files() if cache.shares(path.parent.name)]
        pools = {Key(path.name): path.parent.name for path in files}
        counts = Counter(filter(None, remote.link.map(send, pools.items())))
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "none"
        context.say(f"Results: {outcomes}. Uploaded {decimal(remote.link.uploaded_bytes)}.")
        if notice := unshared.notice(forecast.hits.values(), cache):
            context.say(notice)


def pull(context: Context) -> None:
    """Fetches all that the remote has for this checkout's targets, and runs nothing."""
    cache, name = context.cache, context.variables.get("target")
    with required_remote(context) as remote:
        remote.results.revocations()
        context.engine.consult_team()
        targets = [context.project.target(name)] if name else context.project.targets(context.say)
        unsettled = context.engine.settle([[target.outputs, target.nodes()] for target in targets], PULL)
        settled = context.engine.results().items()
        results = [done.record for stage, done in settled if cache.remote_for(stage.pool, stage.shared)]
        blobs = {blob for record in results for _, blob in leaves(record.outputs)}
        absent = [blob for blob in blobs if not cache.store.blobs.has(blob)]
        remote.fetch([*absent, *(record.log for record in results if record.log)])
        remote.link.check()
        lost = {blob for blob in absent if not _is_there(cache, blob)}
        whole = sum(lost.isdisjoint(blob for _, blob in leaves(record.outputs)) for record in results)
        for step in map(context.engine.forecast("nothing").step, unsettled):
            if step.fate == "would fail":
                context.say(f"warning: nothing was fetched for {step.name}: {step.reason}")
        lacking = len(unsettled) + len(results) - whole
        downloaded = decimal(remote.link.downloaded_bytes)
        context.say(f"Stages: {whole} in the store, {lacking} not to be had. Downloaded {downloaded}.")
        if remote.has_met_damage:
            raise BuildError("The remote gave wrong bytes. `cache:verify-remote` removes what is damaged.")


def prune(context: Context) -> None:
    size, age = (context.variables.get(name) for name in ("size", "age"))
    if not size and not age:
        raise BuildError("Say how much to keep: cache:prune size=50GB, or age=30days, or both.")
    budget = Budget(
        quantity(size or "unlimited", SIZES, "size", "50GB"),
        quantity(age or "unlimited", AGES, "age", "30days"),
    )
    with required_remote(context) as remote:
        remote.link.check(writing=True)
        removed, freed, kept = upkeep.prune(remote.link, budget)
    context.say(f"Results removed: {removed}. Freed {decimal(freed)}, and kept {decimal(kept)}.")


def verify(context: Context) -> None:
    with required_remote(context) as remote:
        checked, faults = upkeep.verify(remote.link, repair=remote.settings.writes)
    for name, fault in sorted(faults.items()):
        context.say(f"{name}: {fault}")
    context.say(f"Objects checked: {checked}. Damaged: {len(faults)}.")
    if faults:
        done = (
            "They were removed or mended"
            if remote.settings.writes
            else "They were left, as it is set to read-only"
        )
        raise BuildError(f"The remote had damaged objects. {done}.")


@contextmanager
def required_remote(context: Context) -> Iterator[Remote]:
    if (remote := context.cache.remote) is None:
        raise BuildError(
            "There is no remote. Set IPUBUILD_REMOTE, or url under [remote] in cache/policy.toml."
        )
    remote.finish()
    try:
        yield remote
        if dropped := len(context.cache.store.records.dropped):
            context.say(
                f"Revoked results dropped from the store: {dropped}. A build replaces them in build/."
            )
    except Fault as fault:
        raise BuildError(f"Cannot use the remote {remote.settings.shown}: {fault}.") from None


def _is_there(cache: Cache, blob: Blob) -> bool:
    """Reading a blob checks that its chunks add up to it. A second request notes a list that did not."""
    blobs = cache.store.blobs
    return blobs.has(blob) and (blobs.is_sound(blob) or not cache.absent([blob]))
