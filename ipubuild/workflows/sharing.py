"""The tasks that look after the remote. Unlike a build, they fail on a fault."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from rich.filesize import decimal

from ipubuild.engine.build import Engine
from ipubuild.engine.declare.project import Context
from ipubuild.engine.declare.stage import Family, Node, Stage, in_order, needs
from ipubuild.errors import BuildError
from ipubuild.store.blob import Blob, Key, leaves
from ipubuild.store.policy import AGES, SIZES, Budget, quantity
from ipubuild.store.remote import upkeep
from ipubuild.store.remote.backend import THREADS, Fault
from ipubuild.store.remote.envelope import slot
from ipubuild.store.remote.remote import Remote

_NOTHING = slot(
    Key("0" * 64)
)  # Asked for, so that a task with no work to do still finds a remote that is down.


def push(context: Context) -> None:
    store = context.engine.store
    with _remote(context) as remote, ThreadPoolExecutor(THREADS) as threads:
        remote.link.check(writing=True)
        remote.link.has(_NOTHING)
        files = [path for path in store.records.files() if path.parent.name in remote.settings.pools]

        def send(key: Key, pool: str) -> str:
            store.lease.hold([key])
            record = store.records.find(key, pool)
            return remote.push(record) if record and record.shared else "not shared"

        pools = {Key(path.name): path.parent.name for path in files}
        counts = Counter(threads.map(send, pools, pools.values()))
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "none"
        context.say(f"Results: {outcomes}. Uploaded {decimal(remote.link.uploaded_bytes)}.")


def pull(context: Context) -> None:
    """Fetches all that the remote has for this checkout's targets, and runs nothing."""
    engine, project, name = context.engine, context.project, context.variables.get("target")
    with _remote(context) as remote:
        remote.link.has(_NOTHING)
        settled: dict[Node, bool] = {}
        for each in [name] if name else project.names():
            try:
                target = project.target(each)
            except BuildError as error:
                if name:
                    raise
                context.say(f"Skipped {each}: {error}")
                continue
            _restore(engine, [target.outputs, [action.needs for action in target.actions.values()]], settled)
        results = [done.record for stage, done in engine.done.items() if engine.team.remote_for(stage)]
        blobs = {blob for record in results for _, blob in leaves(record.outputs)}
        absent = [blob for blob in blobs if not engine.store.blobs.has(blob)]
        remote.fetch(absent)
        remote.link.check()
        lost = {blob for blob in absent if not _is_there(engine, blob)}
        whole = sum(lost.isdisjoint(blob for _, blob in leaves(record.outputs)) for record in results)
        lacking = sum(not is_settled for is_settled in settled.values()) + len(results) - whole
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
    with _remote(context) as remote:
        remote.link.check(writing=True)
        removed, freed, kept = upkeep.prune(remote.link, budget)
    context.say(f"Results removed: {removed}. Freed {decimal(freed)}, and kept {decimal(kept)}.")


def verify(context: Context) -> None:
    with _remote(context) as remote:
        checked, faults = upkeep.verify(remote.link, repair=remote.settings.writes)
    for name, fault in sorted(faults.items()):
        context.say(f"{name}: {fault}")
    context.say(f"Objects checked: {checked}. Damaged: {len(faults)}.")
    if faults:
        done = "They were removed" if remote.settings.writes else "They were left, as it is set to read-only"
        raise BuildError(f"The remote had damaged objects. {done}.")


@contextmanager
def _remote(context: Context) -> Iterator[Remote]:
    if (remote := context.engine.team.remote) is None:
        raise BuildError(
            "There is no remote. Set IPUBUILD_REMOTE, or url under [remote] in cache/policy.toml."
        )
    remote.finish()
    try:
        yield remote
    except Fault as fault:
        raise BuildError(f"Cannot use the remote {remote.settings.shown}: {fault}.") from None


def _restore(engine: Engine, value: Any, settled: dict[Node, bool]) -> None:
    for node in in_order(value, engine.project.target, skip=settled):
        settled[node] = False
        if all(settled[need] for need in needs(node, engine.project.target)):
            with suppress(BuildError):  # Such as an input that this checkout lacks. A build will say so.
                if isinstance(node, Family):
                    settled[node] = _restore_family(engine, node, settled)
                else:
                    settled[node] = engine.restore(node) is not None


def _restore_family(engine: Engine, family: Family, settled: dict[Node, bool]) -> bool:
    stage = family.over if isinstance(family.over, Stage) else family.over.stage
    over = engine.keys.resolve(family.over, lambda _: engine.done[stage].outputs).stored
    if engine.team.absent(over) or not all(map(engine.store.blobs.is_sound, over)):
        return False
    members = engine.members(family)
    _restore(engine, members, settled)
    return all(settled[stage] for stage in members.values())


def _is_there(engine: Engine, blob: Blob) -> bool:
    """Reading a blob checks that its chunks add up to it. A second request notes a list that did not."""
    blobs = engine.store.blobs
    return blobs.has(blob) and (blobs.is_sound(blob) or not engine.team.absent([blob]))
