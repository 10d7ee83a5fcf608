"""Makes the record of a run, unless the run's end cannot be trusted."""

import os
import time
from dataclasses import replace

from ipubuild.core import observed
from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.run import memos
from ipubuild.core.run.protocol import Inconclusive, Result, Room
from ipubuild.core.run.secrecy import Secrecy
from ipubuild.core.store import origin, verdicts
from ipubuild.core.store.blob import leaves
from ipubuild.core.store.blobs import CANNOT_WRITE
from ipubuild.core.store.cache import Cache
from ipubuild.core.store.records import Record, Revoked
from ipubuild.core.trace import disks


class Recorder:
    def __init__(self, cache: Cache, workspace: Workspace) -> None:
        self._store, self._workspace = cache.store, workspace
        self._origin = origin.current(workspace.root, cache.folder, cache.policy.anonymous)

    def record(
        self,
        stage: Stage,
        job: Job,
        room: Room,
        result: Result,
        seconds: float,
        secrecy: Secrecy,
        harness: dict[str, str],
    ) -> Record:
        """Stores it. The job has the run's facts."""
        self._check(stage, job, result)
        asked = [name.removeprefix("variable ") for name in job.manifest if name.startswith("variable ")]
        log, summary = b"", result.summary
        if summary or room.log.stat().st_size:
            mask = secrecy.mask(asked)
            log, summary = room.kept_log(mask), mask(summary)
        record = Record(
            job.key,
            job.manifest,
            result.outputs,
            stage.name,
            created=time.time(),
            seconds=round(seconds, 3),
            peak_rss=room.ended.peak_rss if room.ended else 0,
            cpu_seconds=round(room.ended.cpu_seconds, 3) if room.ended else None,
            figures=result.figures,
            passed=result.passed,
            summary=summary,
            secret=secrecy.leaked(asked, result.outputs, job.manifest, self._store.blobs),
            heard=job.revoked.get(job.key, Revoked()).until,
            origin=self._origin,
            harness=harness,
            checkout=self._workspace.history.checkout,
        )
        record = replace(record, shared=stage.shared and record.may_be_shared)
        with prefixed(CANNOT_WRITE, OSError):
            record = self._in_order(
                replace(record, log=self._store.blobs.put(log) if log else None), job.known
            )
            for name, blob in result.memos.items():
                memos.keep(self._store, job.memos[name], blob)
            self._store.add(record, stage.pool)
        return record

    def refuse_inconclusive(self, stage: Stage, room: Room, result: Result) -> None:
        """Refuses a result that may say more about this machine than about the stage's inputs."""
        has_failed, found = result.passed is False, room.ended and room.ended.accesses
        elsewhere = found.written & found.statuses.keys() if found else set()
        folder = disks.full_among([room.log, *elsewhere], disks.NEARLY_FULL if has_failed else disks.FULL)
        if has_failed:
            folder = folder or (found.filled if found else "") or disks.full_among([room.log], disks.CRAMPED)
        if folder:
            raise Inconclusive(f"The disk of {folder} was full, or nearly so. Nothing was kept.")
        if not has_failed:
            return
        if words := disks.complaint(result.summary) or disks.complaint(os.fsdecode(room.kept_log())):
            raise Inconclusive(f"It failed with '{words}', which is no verdict.")
        if unset := [name for name in stage.secrets if not self._workspace.environ.get(name)]:
            told = "" if isinstance(stage.function, Command) else f"\n{result.summary}"
            raise Inconclusive(
                f"It failed while its secret {unset[0]} is not set, which is no verdict.{told}"
            )

    def _in_order(self, record: Record, known: list[Record]) -> Record:
        """It is dated after the revocation and the verdict that it follows, even if this clock is behind."""
        records = self._store.records
        follows = [
            records.revoked.get(record.key, Revoked()).until + record.seconds,
            *(each.created for each in known),
        ]
        record = replace(record, created=max(record.created, max(follows) + 0.001))
        if record.passed is None:
            return record
        record = replace(record, failures=tuple(sorted(verdicts.failures_of(known))))
        meanwhile = records.find(record.key, "verdict")
        return verdicts.standing([record, *known, *filter(None, [meanwhile])])

    def _check(self, stage: Stage, job: Job, result: Result) -> None:
        if (result.passed is not None) != stage.is_verdict:
            raise BuildError('A stage has pool="verdict" if, and only if, it returns a Verdict.')
        for name, blob in leaves(result.outputs):
            if not self._store.blobs.has(blob):
                raise BuildError(f"Its output {name} names a blob that is not in the store.")
        # A command was given checked copies of its files. All else was read where it lies.
        hasher = self._workspace.hasher
        files = [] if isinstance(stage.function, Command) else job.files
        with observed.apart(stage.name, stage.name):
            paths = [local.path for local in files if hasher.file(local.path) != local]
        for sections, before in job.sections:
            now = hasher.sections(sections)
            paths += [file.path for name, file in before.items() if now.get(name) != file]
        paths += [path for path, files in job.tools.items() if hasher.tool(path)[1] != files]
        changed = [*map(hasher.shown, paths), *job.code.libraries.changed(job.manifest)]
        if changed:
            raise BuildError(f"{changed[0]} changed while it ran, so nothing was kept. Build again.")
