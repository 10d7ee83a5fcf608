"""A traced stage's lead: the record that lists its recent read sets, the newest first.

It is the one record that changes. Nothing rests on it: a wrong or a lost read set costs a miss.
"""

import json
import time
from dataclasses import replace

from ipubuild.core.store.blob import Blob, Key, inline_blob
from ipubuild.core.store.records import Record, canonical, key_of

MOST = 16
_INGREDIENT = "read sets of"
ReadSet = list[str]


def key_for(first: Key) -> Key:
    return key_of({_INGREDIENT: f"#{first}"})


def is_lead(record: Record) -> bool:
    return _INGREDIENT in record.manifest


def name_for(result: Record) -> str:
    return f"lead/{result.name}"


def to(result: Record, first: Key, names: ReadSet) -> Record:
    manifest, name = {_INGREDIENT: f"#{first}"}, name_for(result)
    lead = Record(key_of(manifest), manifest, _blob([names]), name, time.time(), 0, 0, shared=result.shared)
    return replace(lead, checkout=result.checkout, secret=result.secret)  # The name of a fact may hold it.


def read_sets(lead: Record | None) -> list[ReadSet]:
    if lead is None or not isinstance(lead.outputs, Blob):
        return []
    try:
        return [list(map(str, names)) for names in json.loads(lead.outputs.inline or b"[]")[:MOST]]
    except (ValueError, TypeError, LookupError, RecursionError):
        return []


def merged(newer: Record, older: Record | None) -> Record:
    if older is None:
        return newer
    sets = dict.fromkeys(map(tuple, [*read_sets(newer), *read_sets(older)]))
    return replace(newer, outputs=_blob(list(map(list, sets))[:MOST]), secret=newer.secret or older.secret)


def _blob(sets: list[ReadSet]) -> Blob:
    return inline_blob(canonical(sets), "value")
