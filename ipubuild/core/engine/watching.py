"""What a build looked at, in a form in which another process can tell whether it has changed."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from ipubuild.core import globs
from ipubuild.core.key.resolver import Workspace
from ipubuild.core.observed import stamp_of

# By path, or by `pattern_name`: its state as the build found it, or None if that was not noted.
Snapshot = dict[str, str | None]


def pattern_name(top: Path, pattern: str, exclude: Iterable[str] = ()) -> str:
    return json.dumps([str(top), pattern, *exclude])


def snapshot(workspace: Workspace) -> Snapshot:
    hasher, delivered = workspace.hasher, f"{workspace.root}/build/"
    stamps = (hasher.stamps | dict.fromkeys(hasher.changed_meanwhile, "changed")).items()
    seen = {path: stamp for path, stamp in stamps if path.startswith("/") and not path.startswith(delivered)}
    for search, found in dict(hasher.matches).items():
        seen[pattern_name(*search)] = _names(found)
    return seen


def state(name: str, generated: Collection[Path]) -> str:
    try:
        if name.startswith("/"):
            return stamp_of(Path(name).stat())
        top, pattern, *exclude = json.loads(name)
        return _names(globs.matches_but(Path(top), pattern, generated, exclude))
    except (OSError, ValueError):
        return ""


def folder_of(name: str) -> Path:
    """The nearest that exists, of those in which it could change."""
    path = Path(name).parent if name.startswith("/") else Path(*json.loads(name)[:2])
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def _names(found: Iterable[globs.Found]) -> str:
    return "\0".join(sorted(each.name for each in found if not each.real))
