"""The one choice between a local hit, a remote hit and a run."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ipubuild.engine.declare.stage import Stage
from ipubuild.engine.events import Done
from ipubuild.engine.key import observations
from ipubuild.engine.key.resolver import Job, Workspace
from ipubuild.store import verdicts
from ipubuild.store.blob import Key, is_portable, leaves
from ipubuild.store.cache import Cache
from ipubuild.store.records import Record

if TYPE_CHECKING:
    from ipubuild.store.remote.remote import Remote

LOST = "its output was evicted or damaged"
REVOKED = "its result was revoked"


class Miss(NamedTuple):
    reason: str
    earlier: Record | None = None  # What the store has for the key, although the stage must run.


class Lookup:
    def __init__(self, cache: Cache, workspace: Workspace) -> None:
        self.doubts_passes = False
        self._cache = cache
        self._store = cache.store
        self._workspace = workspace
        self._history = workspace.history

    def find(
        self, stage: Stage, job: Job, *, remote: bool = True, dry_run: bool = False, lost: bool = False
    ) -> Done | Miss:
        """A hit is leased and kept in the stage's pool, unless this is a `dry_run`.

        A record is enough for a hit. Once the stage's output has been `lost`, its blobs are needed too.
        """

        def local(key: Key) -> Record | None:
            return self._store.records.find(key, stage.pool) if dry_run else self._use(stage, key)

        def ask() -> "Remote | None":
            return self.remote_for(stage) if remote else None

        def fetched(key: Key) -> Record | None:
            if (team := ask()) is None or (record := team.lookup(key)) is None:
                return None
            if not dry_run:
                self._store.add(record, stage.pool)
                if earlier := self._history.last_record(stage):
                    team.note_similar(record.outputs, earlier.outputs)
            return record

        keyed, record = self._search(stage, job, local)
        if lost and (not record or self._cache.absent([blob for _, blob in leaves(record.outputs)])):
            return Miss(LOST, record)
        forced = "" if lost else self._history.forced(stage)
        unconfirmed, kept = "", record
        if (forced or (record and not lost and self.doubts(stage, record))) and (team := ask()):
            # A forced run asks too, as its result must come after the team's verdict and any revocation.
            theirs = team.lookup(keyed.key) if stage.pool == "verdict" else None
            unconfirmed = team.contact()
            record = self._standing(stage, record, theirs, dry_run)
        if forced:
            return Miss(forced, record)
        if record and kept and record.created != kept.created:
            return Done(stage, "remote", "the team has a newer verdict", record)
        if record:
            reason = self._history.why_kept(stage, keyed.key)
            return Done(stage, "local", reason, record, unconfirmed=unconfirmed)
        reason = self._history.why_missed(stage, keyed.key, keyed.manifest)
        keyed, record = self._search(stage, job, fetched)
        reason = REVOKED if keyed.key in self._store.records.revoked else reason
        return Done(stage, "remote", reason, record) if record else Miss(reason)

    def doubts(self, stage: Stage, record: Record) -> bool:
        """Whether the remote must be asked for a newer verdict. A build that would fail is no no-op."""
        is_in_doubt = record.passed is False or (record.passed is True and self.doubts_passes)
        return is_in_doubt and stage.shared and self._cache.shares(stage.pool)

    def add(self, stage: Stage, job: Job, record: Record) -> None:
        """Makes a new result, which is in the store, one that later builds and the team can find."""
        self._publish(stage, record)
        if record.key != job.key:
            lead = observations.lead_to(record, job)
            is_first = not self._store.records.find(lead.key, stage.pool)
            self._store.add(lead, stage.pool)
            if is_first:
                self._publish(stage, lead, lead.name)

    def prefetch(self, stage: Stage, job: Job) -> None:
        """Starts the request that `find` would make of the remote."""
        team = None if self._history.forced(stage) else self.remote_for(stage)
        if team and not self._store.records.find(job.key, stage.pool):
            team.expect(job.key)

    def remote_for(self, stage: Stage) -> "Remote | None":
        return self._cache.remote_for(stage.pool, stage.shared)

    def _search(
        self, stage: Stage, job: Job, get: Callable[[Key], Record | None]
    ) -> tuple[Job, Record | None]:
        """By the job's key, and failing that by the one that its lead gives."""
        record = get(job.key)
        if not record and isinstance(stage.function, str) and (lead := get(observations.lead_key(job))):
            job = observations.followed(lead, job, self._workspace)
            record = get(job.key)
        return job, record

    def _standing(
        self, stage: Stage, ours: Record | None, theirs: Record | None, dry_run: bool
    ) -> Record | None:
        """What holds once the remote has been asked. Whichever side has the older verdict gets the newer."""
        ours = None if ours is None or self._store.records.is_revoked(ours) else ours
        if theirs is None:
            return ours
        newest = verdicts.newest([ours, theirs] if ours else [theirs])
        if not dry_run and newest != ours:
            self._store.add(newest, stage.pool)
        if not dry_run and newest.created > theirs.created:
            self._publish(stage, newest)
        return newest

    def _publish(self, stage: Stage, record: Record, name: str = "") -> None:
        if is_portable(record.outputs) and (team := self.remote_for(stage)):
            team.publish(record, name or stage.name)

    def _use(self, stage: Stage, key: Key) -> Record | None:
        """A record from another pool, such as a search's trial, is as new to the team as one just made."""
        record = self._store.records.use(key, stage.pool)
        if not record and (record := self._store.records.find(key, stage.pool)):
            self._store.add(record, stage.pool)
            self._publish(stage, record)
        return record
