"""Keeps each pool within its budget, by marking what it may keep and sweeping the rest."""

import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ipubuild.core.store import lease, scratch
from ipubuild.core.store.blob import Digest
from ipubuild.core.store.blobs import Blobs
from ipubuild.core.store.disk import remove, size_of
from ipubuild.core.store.notes import read_note, write_note
from ipubuild.core.store.policy import Budget
from ipubuild.core.store.records import Records

# A full pool is trimmed to this share of its budget, so that the next builds can add to it and not collect.
TRIMMED_SHARE = 0.9
# Beyond this share it keeps only records, without their blobs: keys can still be worked out from those.
BLOB_SHARE = 0.85
NOTE_AGE = 180 * 86400


class Entry(NamedTuple):
    path: Path
    used: float
    size: int  # Of the record alone.
    blobs: frozenset[Digest]  # Those present, with their parts.


class Inventory:
    """What is on disk. It stays true while the gate is held, but for what live sessions add."""

    def __init__(self, blobs: Blobs, records: Records) -> None:
        self._blobs = blobs
        self.files: defaultdict[Digest, dict[Path, int]] = defaultdict(dict)
        for path in blobs.root.glob("*/*"):
            self.files[Digest(path.stem)][path] = size_of(path)
        self.pools: defaultdict[str, list[Entry]] = defaultdict(list)
        for path in records.files():
            record = records.read(path)
            digests = self.with_parts({blob.digest for blob in record.stored()} if record else set())
            entry = Entry(path, path.stat().st_mtime, size_of(path), digests)
            self.pools[path.parent.name].append(entry)
        for path in blobs.disk.root.glob("scratch/*"):
            size = scratch.size_of_entry(path)
            self.pools["scratch"].append(Entry(path, path.stat().st_mtime, size, frozenset()))

    def with_parts(self, digests: set[Digest]) -> frozenset[Digest]:
        found: set[Digest] = set()
        while digests:
            if (digest := digests.pop()) in self.files and digest not in found:
                found.add(digest)
                digests.update(part.digest for part in self._blobs.parts(digest))
        return frozenset(found)

    def size_of(self, digests: frozenset[Digest] | set[Digest]) -> int:
        return sum(sum(self.files[digest].values()) for digest in digests)

    def pool_size(self, pool: str) -> int:
        return self.size_of_entries(self.pools[pool])

    def size_of_entries(self, entries: list[Entry]) -> int:
        blobs = {digest for entry in entries for digest in entry.blobs}
        return sum(entry.size for entry in entries) + self.size_of(blobs)


def collect_within_gate(blobs: Blobs, records: Records, pools: dict[str, Budget]) -> tuple[int, int]:
    """Returns how many entries were removed, and how many bytes were freed."""
    held = lease.sweep(blobs.disk)
    inventory = Inventory(blobs, records)
    usage = read_note(blobs.lease, "usage")
    now = time.time()
    needed = set(inventory.with_parts({Digest(name) for name in held}))
    removed = freed = 0
    for pool in {*pools, *inventory.pools}:
        entries = inventory.pools[pool]
        # A pool that only another project's policy names is not ours to trim.
        kept = _kept(inventory, entries, held, pools[pool], now) if pool in pools else entries
        paths = {entry.path for entry in kept}
        for entry in entries:
            if entry.path not in paths:
                (scratch.remove_entry if pool == "scratch" else remove)(entry.path)
                removed += 1
                freed += entry.size
        needed.update(*(entry.blobs for entry in kept))
        usage.setdefault("pools", {}).setdefault(pool, {})["size"] = inventory.size_of_entries(kept)
    for digest in inventory.files.keys() - needed:
        for path, size in inventory.files[digest].items():
            remove(path)
            freed += size
    for path in blobs.disk.root.glob("projects/*"):
        if now - path.stat().st_mtime > NOTE_AGE:
            remove(path)
    write_note(blobs.lease, "usage", usage | {"collected": now})
    return removed, freed


def _kept(
    inventory: Inventory, entries: list[Entry], held: set[str], budget: Budget, now: float
) -> list[Entry]:
    """The entries of a pool that stay, each with the blobs that it keeps."""
    kept = [entry for entry in entries if entry.path.name in held]
    others = [entry for entry in entries if entry.path.name not in held and now - entry.used <= budget.age]
    if inventory.size_of_entries(kept + others) <= budget.size:
        return kept + others
    counted = {digest for entry in kept for digest in entry.blobs}
    size = inventory.size_of_entries(kept)
    keeps_blobs = True
    for entry in sorted(others, key=lambda entry: -entry.used):
        # What could never fit must not push out all that is older.
        if entry.size > budget.size:
            continue
        blobs = entry.blobs if inventory.size_of_entries([entry]) <= budget.size else frozenset()
        extra = inventory.size_of(blobs - counted)
        if kept:  # The first may take the whole budget, or the next build would only make it again.
            if size + entry.size > TRIMMED_SHARE * budget.size:
                break
            keeps_blobs &= size + entry.size + extra <= BLOB_SHARE * budget.size
        if not keeps_blobs:
            blobs, extra = frozenset(), 0
        kept.append(entry._replace(blobs=blobs))
        counted |= blobs
        size += entry.size + extra
    return kept
