"""What a build looked at, in a form in which another process can tell whether it has changed."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from ipubuild.core import globs
from ipubuild.core.key.hashing import stamp_of
from ipubuild.core.key.resolver import Workspace

# By path, or by `pattern_name`: its state as the build found it, or None if that was not noted.
Snapshot = dict[str, str | None]


def pattern_name(top: Path, pattern: str) -> str:
    return json.dumps([str(top), pattern])


def snapshot(workspace: Workspace) -> Snapshot:
    hasher, delivered = workspace.hasher, f"{workspace.root}/build/"
    stamps = dict(hasher.stamps).items()
    seen = {path: stamp for path, stamp in stamps if path.startswith("/") and not path.startswith(delivered)}
    for (top, pattern), found in dict(hasher.matches).items():
        seen[pattern_name(top, pattern)] = _names(each.name for each in found if not each.real)
    return seen


def state(name: str, generated: Collection[Path]) -> str:
    try:
        if name.startswith("/"):
            return stamp_of(Path(name).stat())
        top, pattern = json.loads(name)
        return _names(globs.files(Path(top), pattern, generated))
    except (OSError, ValueError):
        return ""


def folder_of(name: str) -> Path:
    """The nearest that exists, of those in which it could change."""
    path = Path(name).parent if name.startswith("/") else Path(*json.loads(name))
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def _names(files: Iterable[str]) -> str:
    return "\0".join(sorted(files))
