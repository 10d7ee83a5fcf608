"""The one choice between a local hit, a remote hit and a run."""

from typing import TYPE_CHECKING, NamedTuple

from ipubuild.engine.declare.stage import Stage
from ipubuild.engine.events import Done
from ipubuild.engine.history import History
from ipubuild.engine.key.resolver import Job
from ipubuild.store.blob import Key, leaves
from ipubuild.store.cache import Cache
from ipubuild.store.records import Record

if TYPE_CHECKING:
    from ipubuild.store.remote.remote import Remote

LOST = "its output was evicted or damaged"


class Miss(NamedTuple):
    reason: str
    earlier: Record | None = None  # What the store has for the key, although the stage must run.


class Lookup:
    def __init__(self, cache: Cache, history: History) -> None:
        self._cache = cache
        self._store = cache.store
        self._history = history

    def find(
        self, stage: Stage, job: Job, *, remote: bool = True, dry_run: bool = False, lost: bool = False
    ) -> Done | Miss:
        """A hit is leased and kept in the stage's pool, unless this is a `dry_run`.

        A record is enough for a hit. Once the stage's output has been `lost`, its blobs are needed too.
        """
        record = self._store.records.find(job.key, stage.pool) if dry_run else self._use(stage, job.key)
        if lost:
            if not record or self._cache.absent([blob for _, blob in leaves(record.outputs)]):
                return Miss(LOST, record)
        elif forced := self._history.forced(stage):
            return Miss(forced, record)
        if record:
            return Done(stage, "local", self._history.why_kept(stage, job.key), record)
        reason = self._history.why_missed(stage, job.key, job.manifest)
        if remote and (team := self.remote_for(stage)) and (record := team.lookup(job.key)):
            if not dry_run:
                self._store.add(record, stage.pool)
            return Done(stage, "remote", reason, record)
        return Miss(reason)

    def prefetch(self, stage: Stage, job: Job) -> None:
        """Starts the request that `find` would make of the remote."""
        team = None if self._history.forced(stage) else self.remote_for(stage)
        if team and not self._store.records.find(job.key, stage.pool):
            team.expect(job.key)

    def publish(self, stage: Stage, record: Record) -> None:
        if team := self.remote_for(stage):
            team.publish(record)

    def remote_for(self, stage: Stage) -> "Remote | None":
        return self._cache.remote_for(stage.pool, stage.shared)

    def _use(self, stage: Stage, key: Key) -> Record | None:
        """A record from another pool, such as a search's trial, is as new to the team as one just made."""
        record = self._store.records.use(key, stage.pool)
        if not record and (record := self._store.records.find(key, stage.pool)):
            self._store.add(record, stage.pool)
            self.publish(stage, record)
        return record
