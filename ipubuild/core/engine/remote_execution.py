"""Has another machine run a command. Its files go there and back by way of the team cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.engine import unshared
from ipubuild.core.errors import BuildError, listed
from ipubuild.core.events import Done
from ipubuild.core.key import facts
from ipubuild.core.key.content import FileContent, LocalFile, blob_of, chunks_of, files_of
from ipubuild.core.key.manifest import bare_job, without_files, working_folder
from ipubuild.core.key.reasons import differences
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.run import logs
from ipubuild.core.run.secrecy import variables_in
from ipubuild.core.store.blob import Blob, Key, is_portable
from ipubuild.core.store.cache import Cache
from ipubuild.core.store.records import DOUBT, Record, key_of
from ipubuild.core.store.remote.backend import Fault

FILES = ("inputs", "needs")  # A command's arguments that are in its folder.
MOST_NAMES = 6


class Refusal(BuildError):
    """This worker cannot give the result that was asked for, though another might."""


class RunFailed(BuildError):
    """The work itself failed on a worker, so no other worker is asked."""


@dataclass(frozen=True)
class Order:
    stage: Stage  # Without its files.
    tools: dict[str, str]  # The manifest of that stage, which the worker must come to as well.
    manifest: dict[str, str]
    files: dict[str, dict[str, Blob]]
    environment: dict[str, str | None]  # What `env` passes on.
    secrets: list[str]  # Those that are set. Their values stay here, and the worker uses its own.
    variables: dict[str, str]  # Those whose values are in its words. Their names tell which are secrets.
    known: list[Record]  # The verdicts that the build knows of.
    is_forced: bool
    is_lost: bool
    # These are the policy's, which a worker does not have.
    places: Path
    trusted: tuple[str, ...]


class Receipt(NamedTuple):
    key: Key
    manifest: dict[str, str]
    is_shared: bool


class Cluster(Protocol):
    def connect(self) -> object: ...

    def run(self, order: Order, check: Callable[[Receipt], None]) -> tuple[Receipt, str]:
        """Returns a worker's receipt and its address. A Refusal, from it or from `check`, tries another."""

    def close(self) -> None: ...


class Dispatcher:
    """Sends a build's commands and their inputs to the cluster, and fetches the results."""

    def __init__(self, cluster: Cluster, cache: Cache, workspace: Workspace) -> None:
        self._cluster, self._cache, self._workspace = cluster, cache, workspace
        self._copies: dict[Blob, Blob] = {}  # Of project files, which stages have in common.

    def why_not(self, stage: Stage, job: Job) -> str:
        """Says why a command must run here. If it need not, this connects to the cluster and says nothing."""
        if stage.shared and not self._cache.has_remote:
            raise BuildError(
                "scheduler= needs a team cache, through which the files pass. Set IPUBUILD_REMOTE."
            )
        if reason := unshared.reason(stage, {}, self._cache):
            return reason
        blobs = {name: blob_of(file) for part in _files(job).values() for name, file in part.items()}
        if job.private:
            reason = f"it reads the result of {job.private[0].stage.name}, which is not shared"
        elif job.forerunners:
            reason = f"it shares a scratch folder with {job.forerunners[-1].stage.name}, which it needs"
        elif job.environments:
            reason = "it uses an environment in the project"
        elif not is_portable(blobs):
            reason = "one of its inputs is an absolute link"
        else:
            self._cluster.connect()
        if reason and stage.exclusive:  # The team would take its result for that worker's.
            raise BuildError(f"It cannot go to the worker that has {stage.exclusive}, as {reason}.")
        return reason

    def run(self, stage: Stage, job: Job, reason: str, lost: bool) -> Done:
        workspace, remote, command = self._workspace, self._cache.remote, stage.function
        assert remote and isinstance(command, Command)
        files = {
            part: {name: self._stored(file) for name, file in each.items()}
            for part, each in _files(job).items()
        }
        try:
            remote.send([blob for each in files.values() for blob in each.values() if blob.inline is None])
        except Fault as fault:
            raise BuildError(
                f"Cannot send its inputs to the remote {remote.settings.shown}: {fault}."
            ) from None
        environment = {name: workspace.environ.get(name) for name in stage.env}
        secrets = [name for name in stage.secrets if name in workspace.environ]
        tools, is_forced = _tools(bare_job(stage, workspace)), bool(workspace.history.forced(stage))
        order = Order(
            without_files(stage),
            tools,
            job.manifest,
            files,
            environment,
            secrets,
            variables_in(
                [*command.run, *command.environment.values()],
                {**workspace.project.variables, **workspace.environ},
            ),
            job.known,
            is_forced,
            lost,
            workspace.places,
            remote.settings.trusted,
        )
        try:
            receipt, worker = self._cluster.run(order, lambda receipt: self._check(receipt, stage, job))
        except RunFailed as error:
            workspace.history.note_failure(stage.name, str(error), b"")
            raise
        record = self._fetched(receipt.key, worker)
        self._cache.store.add(replace(record, manifest=record.manifest | job.manifest), stage.pool)
        return Done(stage, "ran", reason, record, logs.shown(self._cache.log(record) or b""), f"on {worker}")

    def close(self) -> None:
        self._cluster.close()

    def _stored(self, file: FileContent) -> Blob:
        if not isinstance(file, LocalFile):
            return file
        if file.blob not in self._copies:
            store = self._cache.store
            store.has_strays = True
            self._copies[file.blob] = store.blobs.put_chunks(chunks_of(file, store.blobs), file.blob.kind)
        return self._copies[file.blob]

    def _check(self, receipt: Receipt, stage: Stage, job: Job) -> None:
        """Refuses a result that would have another key here. Only a run shows what a traced command reads."""
        if why := receipt.manifest.get(DOUBT):
            raise BuildError(f"Its result cannot come back through the team cache: {why}.")
        names = facts.read_set(receipt.manifest, job) if stage.trace else []
        here = facts.extended(job, names, self._workspace)
        if here.key != receipt.key:
            raise Refusal(mismatch("tools", here.manifest, receipt.manifest))
        if not receipt.is_shared:
            raise BuildError(
                "Its result cannot come back through the team cache: an output holds a secret or is an "
                "absolute link, or the tool keeps state outside scratch. "
                "With shared = false it runs here."
            )

    def _fetched(self, key: Key, worker: str) -> Record:
        if self._cache.remote and (record := self._cache.remote.lookup(key)):
            return record
        raise BuildError(
            f"It ran on {worker}, but its result cannot be had from the team cache. "
            "Give the workers the same remote, and a trusted key if the team has any."
        )


def accepted(order: Order, workspace: Workspace) -> Job:
    """Makes an order's job on a worker, or refuses it if the worker lacks a secret or has other tools."""
    workspace.places, workspace.project.variables = order.places, order.variables
    workspace.from_empty = True  # Or the result could not go back through the team cache.
    for name, value in order.environment.items():
        workspace.environ.pop(name, None)
        workspace.environ.update({} if value is None else {name: value})
    if lacking := [name for name in order.secrets if name not in workspace.environ]:
        raise Refusal(f"it has no {listed(lacking, MOST_NAMES)} of its own, and secrets are not sent")
    try:
        job = bare_job(order.stage, workspace)
    except BuildError as error:
        raise Refusal(str(error).rstrip(".")) from None
    if _tools(job) != order.tools:
        raise Refusal(mismatch("tools", order.tools, _tools(job)))
    assert isinstance(job.inputs, Mapping)
    job.inputs = {**job.inputs, **order.files}
    job.stored = [blob for files in order.files.values() for blob in files.values()]
    if order.stage.trace:
        job.folder = working_folder(job, order.stage)
    return replace(job, manifest=order.manifest, key=key_of(order.manifest), known=order.known)


def _files(job: Job) -> dict[str, dict[str, FileContent]]:
    assert isinstance(job.inputs, Mapping)
    return {part: files_of(job.inputs[part]) for part in FILES}


def _tools(job: Job) -> dict[str, str]:
    """Returns the job's manifest without the policy's part, since a worker has no project to take it from."""
    return {name: value for name, value in job.manifest.items() if name not in ("salt", "work")}


def mismatch(what: str, ours: dict[str, str], theirs: dict[str, str]) -> str:
    """Says how a worker's fingerprint differs from the client's, as the reason for a Refusal."""
    return f"its {what} are not this machine's ({differences(ours, theirs, MOST_NAMES)})"
