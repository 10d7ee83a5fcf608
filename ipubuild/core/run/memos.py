"""Keeps stages' memos in the `expansion` pool. A memo is in no key, and never leaves the machine."""

import time

from ipubuild.core.store.blob import Blob
from ipubuild.core.store.records import Record, key_of
from ipubuild.core.store.store import Store

POOL = "expansion"


def recall(store: Store, manifest: dict[str, str]) -> Blob | None:
    record = store.records.use(key_of(manifest), POOL)
    if record is None or not isinstance(record.outputs, Blob):
        return None
    store.count(POOL, hits=1)
    return record.outputs


def keep(store: Store, manifest: dict[str, str], blob: Blob) -> None:
    name = f"memo/{manifest['memo']}"
    store.add(Record(key_of(manifest), manifest, blob, name, time.time(), 0, 0, shared=False), POOL)
