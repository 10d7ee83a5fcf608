"""Prunes and verifies a remote, while others may be using it."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from blake3 import blake3

from ipubuild.core.store import leads
from ipubuild.core.store.blob import Blob, Digest, Key, digest_of, leaves
from ipubuild.core.store.policy import Budget
from ipubuild.core.store.records import Record
from ipubuild.core.store.remote import latest, objects, revocations
from ipubuild.core.store.remote.backend import Listed
from ipubuild.core.store.remote.envelope import RESULTS
from ipubuild.core.store.remote.folder import UNFINISHED
from ipubuild.core.store.remote.link import Link
from ipubuild.core.store.remote.objects import CHUNK_SIZE, CHUNKS, DEPTH, LISTS, TEXT_LIMIT
from ipubuild.core.store.remote.slots import Slots

GRACE = 3600  # Seconds for which an object that no record names may belong to an upload in progress.
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32})?|[0-9a-f]{16}")


@dataclass(frozen=True)
class RemoteResult:
    name: str
    record: Record | None  # None if it is damaged. Its outputs are cut down to those that have objects.
    needs: frozenset[str] | None  # None if an object is missing, or the record is damaged.
    chunks: Sequence[Blob] = ()  # Of the record itself.


class Survey:
    """Records are listed first: as blobs are written before their record, all of theirs will be seen."""

    def __init__(self, link: Link, earlier: "Survey | None" = None) -> None:
        self._link, self._slots = link, Slots(link, set())
        self._lists: dict[Blob, list[Blob] | None] = {}
        self.files: dict[str, Listed] = {
            f"{folder}/{row.name}": row
            for folder in (RESULTS, LISTS, CHUNKS, UNFINISHED)
            for row in link.listing(folder)
            if _OURS.fullmatch(row.name)
        }
        self._known: dict[str, RemoteResult] = {
            entry.name: entry
            for entry in (earlier.entries if earlier else ())
            if earlier and earlier.files[entry.name] == self.files.get(entry.name)
        }
        names = [name for name in self.files if name.startswith(RESULTS)]
        self.entries: list[RemoteResult] = [entry for entry in link.map(self._entry, names) if entry]

    def layout(self, blob: Blob, depth: int = DEPTH) -> list[tuple[str, Blob]] | None:
        """The objects that a reader would take for a blob, chunks in order. None if one is missing."""
        if blob.size <= CHUNK_SIZE and (name := f"{CHUNKS}/{blob.digest}") in self.files:
            return [(name, blob)]
        if (name := f"{LISTS}/{blob.digest}") not in self.files or not depth:
            return None
        if blob not in self._lists:
            self._lists[blob] = objects.decode_list(self._link.get(name, TEXT_LIMIT) or b"", blob)
        found = [(name, blob)]
        for part in self._lists[blob] or ():
            if (inner := self.layout(part, depth - 1)) is None:
                return None
            found += inner
        return found if self._lists[blob] else None

    def size_of(self, names: Iterable[str]) -> int:
        return sum(self.files[name].size for name in names)

    def _entry(self, name: str) -> RemoteResult | None:
        if (known := self._known.get(name)) and known.record:
            record, chunks = known.record, known.chunks
        elif (content := self._slots.read(name, _key(name))) is None:
            return None
        elif content.envelope is None:
            return RemoteResult(name, None, None)
        else:
            record, chunks = _without_inline(content.envelope.record), content.chunks
        layouts = [self.layout(blob) for blob in (*_stored(record), *chunks)]
        log = self.layout(record.log) if record.log and record.log.inline is None else None
        needs = frozenset(inner for layout in (*layouts, log) for inner, _ in layout or ())
        return RemoteResult(name, record, None if None in layouts else needs, chunks)


def prune(link: Link, budget: Budget) -> tuple[int, int, int]:
    """Keeps verdicts and their leads, and then the newest results that fit.

    Returns the results removed, the bytes freed and the bytes kept.
    """
    pointers = [
        f"{latest.LATEST}/{row.name}" for row in link.listing(latest.LATEST) if _OURS.fullmatch(row.name)
    ]
    survey, now = Survey(link), time.time()
    by_key: defaultdict[Key, list[RemoteResult]] = defaultdict(list)
    for entry in survey.entries:
        if entry.needs is not None:
            by_key[_key(entry.name)].append(entry)

    sound = [entry.record for entry in survey.entries if entry.record]
    to_verdicts = {leads.name_for(record) for record in sound if record.passed is not None}

    def rank(entries: list[RemoteResult]) -> tuple[bool, float]:
        is_verdict = any(
            entry.record and (entry.record.passed is not None or entry.record.name in to_verdicts)
            for entry in entries
        )
        return is_verdict, max(survey.files[entry.name].written for entry in entries)

    kept: set[str] = set()
    size = 0
    for entries in sorted(by_key.values(), key=rank, reverse=True):
        is_verdict, written = rank(entries)
        more = {name for entry in entries for name in (entry.name, *(entry.needs or ()))} - kept
        if is_verdict or (max(0, now - written) < budget.age and size + survey.size_of(more) <= budget.size):
            kept |= more
            size += survey.size_of(more)
    dropped = [entry for entry in survey.entries if entry.name not in kept]
    released = {name for entry in dropped for name in entry.needs or ()}
    strays = {name for name, row in survey.files.items() if now - row.written > GRACE}
    records = {entry.name for entry in dropped}
    swept = (released | strays) - kept - records
    _delete(link, records)  # First, so that a prune that is killed leaves no record without its blobs.
    _delete(link, swept)
    _drop_incomplete(link, survey)
    _drop_dangling(link, pointers, {_key(name) for name in kept if name.startswith(RESULTS)})
    results = {_key(entry.name) for entry in dropped if not (entry.record and leads.is_lead(entry.record))}
    return len(results), survey.size_of(records | swept), size


def verify(link: Link, *, repair: bool) -> tuple[int, dict[str, str]]:
    """Returns how many objects there are, and what is wrong with each bad one. `repair` removes those."""
    survey = Survey(link)
    chunks = [name for name in survey.files if name.startswith(CHUNKS)]
    lists = {
        blob
        for entry in survey.entries
        for whole in (_stored(entry.record) if entry.record else ())
        for name, blob in survey.layout(whole) or ()
        if name.startswith(LISTS)
    }
    verdicts = link.map(lambda name: _chunk_is_sound(link, name), chunks)
    faults = {name: "damaged" for name, is_sound in zip(chunks, verdicts, strict=True) if not is_sound}
    wrong = link.map(lambda blob: _adds_up_wrongly(link, survey, blob), lists)
    faults |= {f"{LISTS}/{blob.digest}": "damaged" for blob, bad in zip(lists, wrong, strict=True) if bad}
    damaged = set(faults)
    for entry in survey.entries:
        if entry.record is None:
            faults[entry.name] = "damaged"
        elif entry.needs is None or entry.needs & damaged:
            faults[entry.name] = f"the record of {entry.record.name!r} lacks a sound blob"
    if repair and faults:
        _delete(link, faults.keys() - damaged)
        _delete(link, damaged)
        _drop_incomplete(link, survey)
    if not revocations.is_index_complete(link):
        faults[revocations.INDEX] = "damaged, or it lacks a revocation"
        if repair:
            revocations.complete_index(link)
    return len(survey.files), faults


def _chunk_is_sound(link: Link, name: str) -> bool:
    frame = link.get(name, objects.frame_limit(CHUNK_SIZE))
    return frame is None or digest_of(objects.decompress(frame, CHUNK_SIZE) or b"") == _digest(name)


def _adds_up_wrongly(link: Link, survey: Survey, whole: Blob) -> bool:
    """A list is not to blame for a chunk that is damaged, or has been pruned."""
    hasher = blake3()
    for name, blob in survey.layout(whole) or ():
        if name.startswith(CHUNKS):
            frame = link.get(name, objects.frame_limit(CHUNK_SIZE)) or b""
            if (data := objects.decode_chunk(frame, Blob(blob.digest, CHUNK_SIZE))) is None:
                return False
            hasher.update(data)
    return hasher.hexdigest() != whole.digest


def _drop_incomplete(link: Link, earlier: Survey) -> None:
    """A record that came meanwhile may have counted on an object that has now gone."""
    _delete(link, [entry.name for entry in Survey(link, earlier).entries if entry.needs is None])


def _drop_dangling(link: Link, pointers: list[str], kept: set[Key]) -> None:
    keys = link.map(lambda name: latest.read(link, name)[0], pointers)
    _delete(link, [name for name, key in zip(pointers, keys, strict=True) if key not in kept])


def _delete(link: Link, names: Iterable[str]) -> None:
    link.map(link.delete, names)


def _stored(record: Record) -> list[Blob]:
    return [blob for _, blob in leaves(record.outputs) if blob.inline is None]


def _without_inline(record: Record) -> Record:
    """A survey holds every record of the remote, and could not hold every small file and manifest too."""
    outputs = {name: blob for name, blob in leaves(record.outputs) if blob.inline is None}
    return replace(record, outputs=outputs, manifest=record.manifest if leads.is_lead(record) else {})


def _digest(name: str) -> Digest:
    return Digest(name.partition("/")[2][:64])


def _key(name: str) -> Key:
    return Key(_digest(name))
