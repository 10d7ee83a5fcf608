"""A search's progress, from its checkpoint."""

import os
from pathlib import Path
from typing import Any

from ipubuild.errors import BuildError
from ipubuild.files import expand_home
from ipubuild.models.table import Table, read_json

_FIELDS = {"attempts": int, "cycles": int, "change": str}


def describe(root: Path, name: str) -> dict[str, Any]:
    """A damaged checkpoint costs the page only this part, which then shows `fault`."""
    try:
        file = root / expand_home(name, f"state={name}")
        state = read_json(file, name) if os.path.lexists(file) else Table({}, name)
        steps: list[dict[str, Any]] = [
            {field: Table(step, name, "history.").require(field, kind) for field, kind in _FIELDS.items()}
            for step in state.several("history", dict, ())
        ]
        attempts = max([state.get("attempts", int, 0), *(step["attempts"] for step in steps)])
    except BuildError as error:
        return {"steps": [], "attempts": 0, "fault": str(error)}
    return {"steps": steps, "attempts": attempts, "fault": ""}
