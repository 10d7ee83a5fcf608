"""Looks after a store by hand: statistics, a collection, a full check, and eviction of chosen entries."""

import math
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ipubuild.core.store import lease
from ipubuild.core.store.blob import Blob, Digest, Key
from ipubuild.core.store.collect import Inventory, collect_within_gate
from ipubuild.core.store.disk import remove, size_of
from ipubuild.core.store.notes import read_note, write_note
from ipubuild.core.store.policy import Budget
from ipubuild.core.store.records import Record
from ipubuild.core.store.store import Store


class PoolStatistics(NamedTuple):
    name: str
    entries: int
    size: int
    hits: int
    runs: int
    seconds_saved: float


def records(store: Store) -> Iterator[Record]:
    return filter(None, map(store.records.read, store.records.files()))


def statistics(store: Store) -> tuple[list[PoolStatistics], int]:
    """Each pool, and the bytes on disk in all."""
    with lease.gate(store.disk, shared=True):
        inventory = Inventory(store.blobs, store.records)
    usage = read_note(store.lease, "usage").get("pools", {})
    pools = []
    for name in dict.fromkeys([*store.pools, *inventory.pools]):
        counts = usage.get(name, {})
        hits, runs, saved = (counts.get(field, 0) for field in ("hits", "runs", "saved_ms"))
        size = inventory.pool_size(name)
        pools.append(PoolStatistics(name, len(inventory.pools[name]), size, hits, runs, saved / 1000))
    own = sum(entry.size for entries in inventory.pools.values() for entry in entries)
    return pools, own + inventory.size_of(set(inventory.files))


def collect(store: Store, only: Collection[str] = (), size: float = math.inf) -> tuple[int, int]:
    """Trims every pool, or `only` some, to its budget, and further until they take `size` between them.

    A pool of unlimited size, such as the verdicts', is held to `size` only if it is named.
    """
    pools = {name: store.pools[name] for name in only or store.pools}
    with lease.gate(store.disk):
        if size < math.inf:
            sharing = [name for name, budget in pools.items() if only or budget.size < math.inf]
            age = _age_that_fits(Inventory(store.blobs, store.records), sharing, size)
            pools |= {
                name: Budget(min(size, pools[name].size), min(age, pools[name].age)) for name in sharing
            }
        last = read_note(store.lease, "usage").get("collected", 0)
        result = collect_within_gate(store.blobs, store.records, pools)
        if only:  # The other pools' daily collection is as near as it was.
            write_note(store.lease, "usage", read_note(store.lease, "usage") | {"collected": last})
        return result


def _age_that_fits(inventory: Inventory, pools: Iterable[str], size: float) -> float:
    """Returns the age of the most recently used entry for which `size` has no room."""
    counted: set[Digest] = set()
    total = 0
    entries = (entry for pool in pools for entry in inventory.pools[pool])
    for entry in sorted(entries, key=lambda entry: -entry.used):
        # The collection drops what could never fit, so that must not push out all that is older.
        if entry.size <= size:
            blobs = entry.blobs if inventory.size_of_entries([entry]) <= size else frozenset()
            total += entry.size + inventory.size_of(blobs - counted)
            counted |= blobs
        if total > size:
            return time.time() - entry.used
    return math.inf


def verify(store: Store) -> tuple[int, list[str]]:
    """Returns how many files were read, and the names of the damaged ones, which are now gone."""
    with lease.gate(store.disk):
        files = list(store.records.files())
        damaged = [path for path in files if store.records.read(path) is None]
        for path in damaged:
            remove(path)
    # Lists of parts come last, so that a damaged part is not taken for a damaged list.
    blobs = sorted(store.blobs.root.glob("*/*"), key=lambda path: path.suffix == ".parts")
    for path in blobs:
        blob = Blob(Digest(path.stem), sys.maxsize)
        with lease.gate(store.disk, shared=True):
            lacks_a_part = bool(store.blobs.parts(blob.digest)) and not store.blobs.has(blob)
            if path.exists() and not lacks_a_part and not store.blobs.is_sound(blob):
                damaged.append(path)
    return len(files) + len(blobs), [str(path.relative_to(store.disk.root)) for path in damaged]


def evict(store: Store, keys: Iterable[Key]) -> int:
    """Drops these from every pool, with the blobs that nothing else needs. Returns the bytes freed."""
    with lease.gate(store.disk):
        freed = 0
        for key in keys:
            for path in store.records.root.glob(f"*/{key}"):
                freed += size_of(path)
                remove(path)
        return freed + collect_within_gate(store.blobs, store.records, store.pools)[1]
