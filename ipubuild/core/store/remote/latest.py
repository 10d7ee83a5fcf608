"""`latest/DIGEST`: the key of the newest result for a stage's name. It only explains misses."""

import json
import threading
import time
from collections import defaultdict

from ipubuild.core.store.blob import Key, checked_digest, digest_of
from ipubuild.core.store.records import Record, canonical
from ipubuild.core.store.remote.link import Link

LATEST = "latest"
_LIMIT = 1024


class Latest:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def key(self, stage: str) -> Key | None:
        return read(self._link, _name(stage))[0]

    def offer(self, stage: str, record: Record) -> None:
        with self._locks[stage]:
            key, created = read(self._link, _name(stage))
            if key is None or created < record.created or created > time.time():
                self._link.put(_name(stage), canonical([record.key, record.created]))


def read(link: Link, name: str) -> tuple[Key | None, float]:
    """A key, and when its result was made."""
    data = link.get(name, _LIMIT)
    try:
        key, created = json.loads(data or b"")
        return Key(checked_digest(key)), float(created)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return None, 0


def _name(stage: str) -> str:
    return f"{LATEST}/{digest_of(canonical(stage))}"
