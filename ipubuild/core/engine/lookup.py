"""The one choice between a local hit, a remote hit and a run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

from ipubuild.core.declare.stage import Stage
from ipubuild.core.events import Done
from ipubuild.core.key import facts
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.store import leads, verdicts
from ipubuild.core.store.blob import Key, leaves
from ipubuild.core.store.cache import Cache
from ipubuild.core.store.records import DOUBT, OLD_STATE, Record

if TYPE_CHECKING:
    from ipubuild.core.store.remote.remote import Remote

Get = Callable[[Key], Record | None]
LOST = "its output was evicted or damaged"
REVOKED = "its result was revoked"


@dataclass
class Miss(Exception):
    reason: str
    earlier: Record | None = None  # What the store has for the key, although the stage must run.


class Lookup:
    def __init__(self, cache: Cache, workspace: Workspace) -> None:
        self.doubts_passes = False
        self.cache = cache
        self._store = cache.store
        self.workspace = workspace
        self._history = workspace.history

    def find(
        self, stage: Stage, job: Job, *, remote: bool = True, dry_run: bool = False, lost: bool = False
    ) -> Done | Miss:
        """A hit is leased and kept in the stage's pool, unless this is a `dry_run`.

        A record is enough for a hit. Once the stage's output has been `lost`, its blobs are needed too.
        """

        def local(key: Key) -> Record | None:
            record = self._store.records.find(key, stage.pool) if dry_run else self._use(stage, key)
            return None if record and self._is_too_old(stage, record) else record

        def ask() -> "Remote | None":
            return self.remote_for(stage) if remote else None

        def fetched(key: Key) -> Record | None:
            if (team := ask()) is None or (record := team.lookup(key)) is None:
                return None
            if not dry_run and not leads.is_lead(record):
                self._add_fetched(stage, job, record)
                if earlier := self._history.last_record(stage):
                    team.note_similar(record.outputs, earlier.outputs)
            return record

        record = self._unchanged(stage, job, local) or self._search(stage, job, local)
        if lost and (not record or self.cache.absent([blob for _, blob in leaves(record.outputs)])):
            return Miss(LOST, record)
        forced = "" if lost else self._history.forced(stage)
        unconfirmed, kept = "", record
        if (forced or (record and not lost and self.doubts(stage, record))) and (team := ask()):
            # A forced run asks too, as its result must come after the team's verdict and any revocation.
            theirs = self._search(stage, job, team.lookup) if stage.is_verdict else None
            unconfirmed = team.contact()
            record = self._standing(stage, job, record, theirs, dry_run)
        if forced:
            return Miss(forced, record)
        if record and kept and record.created != kept.created:
            return Done(stage, "remote", "the team has a newer verdict", record)
        if record:
            reason = self._history.why_kept(stage, record.key)
            return Done(stage, "local", reason, record, unconfirmed=unconfirmed)
        keyed = self._likely(stage, job)
        reason = self._history.why_missed(stage, keyed.key, keyed.manifest)
        if self.workspace.from_empty and stage.scratch_folder and self._search(stage, job, self._any(stage)):
            reason = "its result was made on what an earlier build left in scratch"
        record = self._search(stage, job, fetched)
        reason = REVOKED if keyed.key in self._store.records.revoked else reason
        return Done(stage, "remote", reason, record) if record else Miss(reason)

    def holding(self, stage: Stage, job: Job) -> list[Record]:
        team = self.remote_for(stage)
        ours = self._found(stage, job, self._any(stage))
        return [*ours, *(self._found(stage, job, team.lookup) if team else ())]

    def doubts(self, stage: Stage, record: Record) -> bool:
        """Whether the remote must be asked for a newer verdict. A build that would fail is no no-op."""
        is_in_doubt = record.passed is False or (record.passed is True and self.doubts_passes)
        return is_in_doubt and stage.shared and self.cache.shares(stage.pool)

    def add(self, stage: Stage, job: Job, record: Record) -> None:
        """Makes a new result, which is in the store, one that later builds and the team can find."""
        self._publish(stage, record)
        if stage.trace and DOUBT not in record.manifest:
            lead = self._add_read_set(stage, job, record)
            if record.may_be_shared:
                self._publish(stage, lead)

    def prefetch(self, stage: Stage, job: Job) -> None:
        """Starts the requests that `find` would make of the remote first."""

        def newest(lead: Record) -> list[Key]:
            return [facts.extended(job, names, self.workspace).key for names in leads.read_sets(lead)[:1]]

        team = None if self._history.forced(stage) else self.remote_for(stage)
        key = leads.key_for(job.key) if stage.trace else job.key
        if not team or self._store.records.find(key, stage.pool):
            return
        if stage.trace:
            team.expect(key, newest)
        else:
            team.expect(key)

    def remote_for(self, stage: Stage) -> "Remote | None":
        return self.cache.remote_for(stage.pool, stage.shared)

    def _any(self, stage: Stage) -> Get:
        return lambda key: self._store.records.find(key, stage.pool)

    def _is_too_old(self, stage: Stage, record: Record) -> bool:
        return self.workspace.from_empty and bool(stage.scratch_folder) and OLD_STATE in record.manifest

    def _unchanged(self, stage: Stage, job: Job, get: Get) -> Record | None:
        """A traced stage's last result, if it still holds. That spares a no-op the lead and the hashing."""
        last = self._history.arrival(stage.name) if stage.trace and not stage.is_verdict else None
        if last and (record := get(last.key)) and facts.holds(record.manifest, job, self.workspace):
            self._store.records.renew(leads.key_for(job.key), stage.pool)
            return record
        return None

    def _search(self, stage: Stage, job: Job, get: Get) -> Record | None:
        # A verdict's failure may have read other things.
        records = list(islice(self._found(stage, job, get), None if stage.is_verdict else 1))
        return verdicts.standing(records) if records[1:] else next(iter(records), None)

    def _found(self, stage: Stage, job: Job, get: Get) -> Iterator[Record]:
        """By the job's key or, for a traced stage, by those that its lead gives."""
        if not stage.trace:
            jobs = [job, facts.with_facts(job, facts.FROM_AN_EARLIER_RUN)] if stage.scratch_folder else [job]
            return filter(None, (get(each.key) for each in jobs))
        sets = sorted(leads.read_sets(get(leads.key_for(job.key))), key=lambda names: OLD_STATE in names)
        return filter(None, (get(facts.extended(job, names, self.workspace).key) for names in sets))

    def _likely(self, stage: Stage, job: Job) -> Job:
        """Returns the job with the facts that explain a miss: those of its last result."""
        if not stage.trace:
            return job
        if last := self._history.last_record(stage):
            return facts.extended(job, facts.read_set(last.manifest, job), self.workspace)
        lead = self._store.records.find(leads.key_for(job.key), stage.pool)
        return facts.extended(job, next(iter(leads.read_sets(lead)), []), self.workspace)

    def _add_fetched(self, stage: Stage, job: Job, record: Record) -> None:
        """The remote has only digests of the values, and the job has the values."""
        self._store.add(replace(record, manifest=record.manifest | job.manifest), stage.pool)
        if stage.trace:
            self._add_read_set(stage, job, record)

    def _add_read_set(self, stage: Stage, job: Job, record: Record) -> Record:
        """Returns a lead that has this one alone."""
        lead = leads.to(record, job.key, facts.read_set(record.manifest, job))
        self._store.add(
            leads.merged(lead, self._store.records.find(lead.key, stage.pool)), stage.pool, durable=False
        )
        return lead

    def _standing(
        self, stage: Stage, job: Job, ours: Record | None, theirs: Record | None, dry_run: bool
    ) -> Record | None:
        """What holds once the remote has been asked. Each side gets what only the other knew."""
        ours = None if ours is None or self._store.records.is_revoked(ours) else ours
        if theirs is None:
            return ours
        standing = verdicts.standing([ours, theirs] if ours else [theirs])
        if not dry_run and standing != ours:
            self._add_fetched(stage, job, standing)
        if (
            not dry_run
            and ours
            and (standing.created, standing.failures) != (theirs.created, theirs.failures)
        ):
            self._publish(stage, ours)
        return standing

    def _publish(self, stage: Stage, record: Record) -> None:
        if record.may_be_shared and (team := self.remote_for(stage)):
            team.publish(record, stage.name)

    def _use(self, stage: Stage, key: Key) -> Record | None:
        """A record from another pool, such as a search's trial, is as new to the team as one just made."""
        record = self._store.records.use(key, stage.pool)
        if not record and (record := self._store.records.find(key, stage.pool)):
            self._store.add(record, stage.pool)
            self._publish(stage, record)
            return self._store.records.use(key, stage.pool)
        return record
