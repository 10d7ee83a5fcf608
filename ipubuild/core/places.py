"""The names of places. A stage's place is the folder in which it runs, at one real path on every machine."""

import re
from pathlib import Path

USUAL_BASE = Path("/tmp").resolve()  # It holds the places, unless the policy's `work` names another folder.
PLACE_PREFIX = "ipubuild-stage-"
DIGITS = 12
PLACE = re.compile(f"{PLACE_PREFIX}[0-9a-f]{{{DIGITS}}}(?![^/])")


def place_in(base: Path, digest: str) -> Path:
    return base / f"{PLACE_PREFIX}{digest[:DIGITS]}"


def place_of(path: Path) -> Path | None:
    """Returns the innermost place that a path lies in."""
    return next((folder for folder in (path, *path.parents) if PLACE.fullmatch(folder.name)), None)
