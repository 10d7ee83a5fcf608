"""Makes a family's stages from the output that lists them."""

import json
import traceback
from typing import Any

from ipubuild.core.declare.stage import Family, Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.key.content import Resolved
from ipubuild.core.key.history import History
from ipubuild.core.store.blob import Blob
from ipubuild.core.store.blobs import Blobs


def expand(family: Family, blobs: Blobs, history: History, over: Resolved) -> dict[str, Stage]:
    entries = _json(over, blobs)
    if not isinstance(entries, dict):
        raise BuildError(f"it needs a dict to make its stages from, not {entries!r:.60}.")
    members = {key: _member(family, key, entry) for key, entry in sorted(entries.items())}
    history.hand_down(family, members.values())
    return members


def _member(family: Family, key: str, entry: Any) -> Stage:
    try:
        stage = family.member(key, entry)
    except BuildError:
        raise
    except (Exception, SystemExit) as error:
        theirs = error.__traceback__ and error.__traceback__.tb_next
        raise BuildError("".join(traceback.format_exception(type(error), error, theirs)).rstrip()) from None
    if not isinstance(stage, Stage):
        raise BuildError(f"its member for {key!r} must be a Stage, not {stage!r:.60}.")
    return stage


def _json(value: Any, blobs: Blobs) -> Any:
    if not isinstance(value, Blob):
        return {name: _json(entry, blobs) for name, entry in value.items()}
    if value.kind not in ("value", "text"):
        return value
    data = blobs.read(value)
    if value.kind == "text":
        return data.decode()
    if b"\0" not in data:
        return json.loads(data)
    from ipubuild.core import codec  # Only bytes and arrays need it, and it is slow to import.

    return codec.decode(data, Any)
