"""`cache:stats`, `cache:gc`, `cache:verify` and `cache:evict`."""

import math

from rich.filesize import decimal

from ipubuild.engine.declare.project import Context
from ipubuild.engine.history import KEYS
from ipubuild.errors import BuildError, suggestion
from ipubuild.store import collect as collection
from ipubuild.store import upkeep

_ROW = "{:<12}{:>9}{:>11}{:>11}{:>9}{:>9}{:>12}"
_SHORTEST_KEY = 8


def stats(context: Context) -> None:
    store = context.engine.store
    pools, total = upkeep.statistics(store)
    context.say(_ROW.format("pool", "entries", "size", "budget", "hits", "runs", "time saved"))
    for pool in pools:
        limit = store.pools[pool.name].size if pool.name in store.pools else math.inf
        budget = "unlimited" if limit == math.inf else decimal(int(limit))
        saved = f"{pool.seconds_saved:,.1f} s"
        context.say(
            _ROW.format(pool.name, pool.entries, decimal(pool.size), budget, pool.hits, pool.runs, saved)
        )
    context.say(f"{decimal(total)} in {store.disk.root.parent}, counting once what pools share.")


def collect(context: Context) -> None:
    removed, freed = collection.collect(context.engine.store)
    context.say(f"Entries removed: {removed}. Freed {decimal(freed)}.")


def verify(context: Context) -> None:
    checked, dropped = upkeep.verify(context.engine.store)
    for name in dropped:
        context.say(f"damaged, and dropped: {name}")
    context.say(f"Files checked: {checked}. Damaged: {len(dropped)}.")


def evict(context: Context) -> None:
    """A stage's name stands for the entry that it last used here, or failing that for all that it made."""
    engine, entry = context.engine, context.variables.get("entry")
    if not entry:
        raise BuildError("Say what to drop: cache:evict entry=E, where E is a stage's name or its key.")
    names = {record.key: record.name for record in upkeep.records(engine.store)}
    keys = [key for key in names if key == engine.history.get(KEYS, entry)]
    keys = keys or [key for key, name in names.items() if name == entry]
    keys = keys or [key for key in names if len(entry) >= _SHORTEST_KEY and key.startswith(entry)]
    if not keys:
        raise BuildError(f"The store has no entry {entry!r}. {suggestion(entry, set(names.values()))}")
    freed = upkeep.evict(engine.store, keys)
    for key in keys:
        context.say(f"Dropped {names[key]} ({key[:12]}).")
    context.say(f"Freed {decimal(freed)}.")
