"""`cache:show` and `cache:revoke`. An entry is named by its stage, its key, or a file that it delivered."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ipubuild.core.declare.stage import Family, Node, verdicts_among
from ipubuild.core.declare.walk import mentioned
from ipubuild.core.errors import BuildError, listed, prefixed, suggestion
from ipubuild.core.events import moment
from ipubuild.core.store import origin, upkeep
from ipubuild.core.store.blob import Key, leaves
from ipubuild.core.store.records import Record
from ipubuild.core.store.remote.backend import Fault, Unsupported
from ipubuild.core.store.remote.envelope import RESULTS
from ipubuild.core.store.remote.revocations import Revocation
from ipubuild.core.store.streams import file_digest
from ipubuild.core.tasks.cache.sharing import required_remote
from ipubuild.core.tasks.context import Context

Found = dict[Key, Record | None]  # None if neither the store nor the remote has a result for it.


def show(context: Context) -> None:
    found = _find(context, entry := _entry(context, "show"))
    revocations = _revocations(context)
    for key, record in found.items():
        if record:
            context.say("\n".join(_lines(record)))
        if revoked := revocations.get(key):
            by = origin.described(revoked.origin)
            stands = (
                " This one is later, and stands." if record and not record.falls_to(revoked.scope) else ""
            )
            context.say(
                f"Results for {key[:12]} made up to {moment(revoked.until)} were revoked{by}.{stands}"
            )
        elif not record:
            raise BuildError(f"No result for {entry} is kept (key {key[:12]}).")


def revoke(context: Context) -> None:
    entry, cache = _entry(context, "revoke"), context.cache
    with required_remote(context) as remote:
        remote.link.check(writing=True)
        remote.results.revocations()
        found, judged = _find(context, entry), _verdicts(context, entry)
        if len(found) > 1 and not found.keys() <= judged.keys():
            choices = [f"  {key[:12]}  {_made(each) if each else ''}" for key, each in found.items()]
            raise BuildError("\n".join([f"{entry} could mean any of these. Name one by its key:", *choices]))
        by = origin.current(context.root, cache.folder, cache.policy.anonymous)
        for key, record in (found | judged).items():
            until = moment(remote.results.revoke(key, by).until)
            what = _made(record) if record else "neither this store nor the remote had one"
            context.say(f"Revoked every result for {key[:12]} made up to {until}: {what}.")
            try:
                remote.results.delete(key)
            except Fault as fault:
                context.say(f"The remote keeps its copy, which no build will use: {fault}.")


def _verdicts(context: Context, name: str) -> Found:
    """A stage's pass and its failure have a key each if their runs read other files."""
    forecast = context.engine.forecast("blobs")
    stages = [stage for stage in forecast.stages(_above(name, _nodes(context))) if stage.name == name]
    return {record.key: record for stage in verdicts_among(stages) for record in forecast.holding(stage)}


def _nodes(context: Context) -> list[Node]:
    return [node for target in context.project.targets() for node in target.nodes()]


def _above(name: str, nodes: list[Node]) -> list[Node]:
    """Returns the stage of that name, or the family that may have it."""
    return [node for node in nodes if f"{name}/".startswith(f"{node.name}/")]


def _entry(context: Context, verb: str) -> str:
    if not (entry := context.variables.get("entry")):
        raise BuildError(f"Say what to {verb}: cache:{verb} entry=E, where E is a stage, a key or a file.")
    return entry


def _find(context: Context, entry: str) -> Found:
    nodes = _nodes(context)
    if found := _by_stage(context, entry, nodes) or _by_key(context, entry) or _by_file(context, entry):
        return found
    names = [node.name for node in nodes]
    if families := [node for node in nodes if node.name == entry and isinstance(node, Family)]:
        stages = context.engine.forecast("blobs").stages(families)
        members = [stage.name for stage in stages if stage.name.startswith(f"{entry}/")]
        raise BuildError(
            f"{entry} is a family. Name one of its members: {listed(members, 5) or 'none is known'}."
        )
    if entry in names:
        raise BuildError(f"No result for {entry} is kept.")
    raise BuildError(
        f"{entry!r} is no stage, no key of a kept result and no file. {suggestion(entry, names)}"
    )


def _by_stage(context: Context, name: str, nodes: list[Node]) -> Found:
    """The result that this checkout last used, and the one that its inputs come to now."""
    last, forecast = context.engine.history.arrival(name), context.engine.forecast("blobs")
    used: Found = {last.key: _record(context, last.key)} if last else {}
    stages = forecast.stages(_above(name, nodes))
    found: Found = {key: record for key, record in used.items() if record}
    for stage in stages:
        if stage.name == name and (hit := forecast.hits.get(stage)):
            found[hit.key] = hit.record
    return found or used


def _by_key(context: Context, digits: str) -> Found:
    if not re.fullmatch("[0-9a-f]{8,64}", digits):
        return {}
    keys = [path.name for path in context.cache.store.records.files() if path.name.startswith(digits)]
    keys += [digits] if len(digits) == 64 else []
    if not keys and (remote := context.cache.remote) and not remote.contact():
        names = list(map(str, remote.results.revocations()))
        with suppress(Unsupported):
            names += [row.name[:64] for row in remote.link.listing(RESULTS)]
        keys = [name for name in names if name.startswith(digits)]
    return {key: _record(context, key) for key in map(Key, keys)}


def _by_file(context: Context, name: str) -> Found:
    """Several results may hold the same bytes. It prefers the one that delivered them here."""
    if not (path := context.root / name).is_file():
        return {}
    with prefixed(f"Cannot read {name}", OSError):
        digest = file_digest(path)
    holding = {
        record.key: (record, names)
        for record in upkeep.records(context.cache.store)
        if (names := [leaf for leaf, blob in leaves(record.outputs) if blob.digest == digest])
    }
    delivering = _delivering(context, path)
    if not holding:
        if revoked := [key for key in delivering & _revocations(context).keys() if not _record(context, key)]:
            return dict.fromkeys(sorted(revoked))
        raise BuildError(
            f"No result in the store has the bytes of {name}. Was it edited, evicted or revoked?"
        )
    preferences: list[Callable[[Record, list[str]], bool]] = [
        lambda record, _: record.key in delivering,
        lambda record, _: (
            (last := context.engine.history.arrival(record.name)) is not None and last.key == record.key
        ),
        lambda _, names: any(str(path).endswith(f"/{leaf}") for leaf in names),
    ]
    for prefers in preferences:
        holding = {key: pair for key, pair in holding.items() if prefers(*pair)} or holding
    return {key: record for key, (record, _) in holding.items()}


def _delivering(context: Context, path: Path) -> set[Key]:
    """The last keys of the stages whose outputs go to the folder in build/ that this file is in."""
    targets = [
        each for each in context.project.targets() if path.is_relative_to(context.root / "build" / each.name)
    ]
    nodes = mentioned([target.outputs for target in targets], context.project.outputs)
    return {last.key for node in nodes if (last := context.engine.history.arrival(node.name))}


def _revocations(context: Context) -> dict[Key, Revocation]:
    remote = context.cache.remote
    return remote.results.revocations() if remote and not remote.contact() else {}


def _record(context: Context, key: Key) -> Record | None:
    remote = context.cache.remote
    return context.cache.store.records.find(key, "") or (remote.lookup(key) if remote else None)


def _lines(record: Record) -> list[str]:
    source = {None: "made with this store", "": "fetched, with no signature checked"}
    cpu = "" if record.cpu_seconds is None else f", {record.cpu_seconds:,.2f} s of CPU"
    facts = {
        "stage": record.name,
        "key": record.key,
        "made": f"{moment(record.created)}{origin.described(record.origin)}",
        "took": f"{record.seconds:,.2f} s{cpu}, and {record.peak_rss / 1e6:,.0f} MB of memory",
        "source": source.get(record.signer, f"signed by {record.signer}"),
    }
    if record.passed is not None:
        flaky = f", and flaky: the opposite at {moment(record.contradicted)}" if record.contradicted else ""
        facts["verdict"] = ("passed" if record.passed else "failed") + flaky
    if record.figures:
        facts["figures"] = ", ".join(f"{name}={value:,}" for name, value in record.figures.items())
    inputs = [f"  {name}: {value}" for name, value in sorted(record.manifest.items())]
    outputs = [
        f"  {name or '.'}: {blob.size:,} bytes #{blob.digest}" for name, blob in leaves(record.outputs)
    ]
    if record.harness:
        inputs += ["harness", *(f"  {name}: {value}" for name, value in sorted(record.harness.items()))]
    return [*(f"{name:9}{text}" for name, text in facts.items()), "inputs", *inputs, "outputs", *outputs]


def _made(record: Record) -> str:
    return f"{record.name}, made {moment(record.created)}{origin.described(record.origin)}"
