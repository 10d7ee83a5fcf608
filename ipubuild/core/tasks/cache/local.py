"""`cache:stats`, `cache:gc`, `cache:verify` and `cache:evict`."""

import math

from rich.filesize import decimal

from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.store import upkeep
from ipubuild.core.tasks.context import Context
from ipubuild.core.units import SIZES, quantity

_ROW = "{:<12}{:>9}{:>11}{:>11}{:>9}{:>9}{:>12}"
_SHORTEST_KEY = 8


def stats(context: Context) -> None:
    store = context.cache.store
    pools, total = upkeep.statistics(store)
    context.say(_ROW.format("pool", "entries", "size", "budget", "hits", "runs", "time saved"))
    for pool in pools:
        limit = store.pools[pool.name].size if pool.name in store.pools else math.inf
        budget = "unlimited" if limit == math.inf else decimal(int(limit))
        saved = f"{pool.seconds_saved:,.1f} s"
        size = decimal(pool.size)
        context.say(_ROW.format(pool.name, pool.entries, size, budget, pool.hits, pool.runs, saved))
    context.say(f"{decimal(total)} in {context.cache.folder}, counting once what pools share.")


def collect(context: Context) -> None:
    store, given = context.cache.store, context.variables
    store.may_collect = not given.keys() & {"pool", "size"}  # It would trim every pool as it closed.
    pools = [name.strip() for name in given["pool"].split(",")] if "pool" in given else []
    for name in pools:
        if name not in store.pools:
            raise BuildError(f"There is no pool {name!r}. {suggestion(name, store.pools)}")
    size = given.get("size", "unlimited")
    removed, freed = upkeep.collect(store, pools, 0 if size == "0" else quantity(size, SIZES, "size", "2GB"))
    context.say(f"Entries removed: {removed}. Freed {decimal(freed)}.")


def verify(context: Context) -> None:
    checked, dropped = upkeep.verify(context.cache.store)
    for name in dropped:
        context.say(f"damaged, and dropped: {name}")
    context.say(f"Files checked: {checked}. Damaged: {len(dropped)}.")


def evict(context: Context) -> None:
    """A stage's name stands for the entry that it last used here, or failing that for all that it made."""
    store, entry = context.cache.store, context.variables.get("entry")
    if not entry:
        raise BuildError("Say what to drop: cache:evict entry=E, where E is a stage's name or its key.")
    names = {record.key: record.name for record in upkeep.records(store)}
    last = context.engine.history.arrival(entry)
    keys = [key for key in names if last and key == last.key]
    keys = keys or [key for key, name in names.items() if name == entry]
    keys = keys or [key for key in names if len(entry) >= _SHORTEST_KEY and key.startswith(entry)]
    if not keys:
        raise BuildError(f"The store has no entry {entry!r}. {suggestion(entry, set(names.values()))}")
    freed = upkeep.evict(store, keys)
    for key in keys:
        context.say(f"Dropped {names[key]} ({key[:12]}).")
    context.say(f"Freed {decimal(freed)}.")
