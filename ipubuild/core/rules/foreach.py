"""The files for each of which a `foreach` table makes a stage."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ipubuild.core import globs, observed
from ipubuild.core.declare.inputs import Files, Lazy
from ipubuild.core.errors import BuildError, listed, prefixed
from ipubuild.core.files import is_inside
from ipubuild.core.store.policy import load_policy


def files(root: Path, patterns: Sequence[str], targets: Iterable[str] = ()) -> list[str]:
    """In the order of the patterns, and then of their names. Those among ordinary tasks' `targets` count."""
    coming = [path for path in targets if globs.is_like_a_file(path) and not observed.lexists(path)]
    coming = [os.path.relpath(path, root) for path in coming if path.startswith(f"{root}/")]
    generated = observed.real(root / "build"), observed.real(load_policy(root).store)
    names: list[str] = []
    if not patterns:
        raise BuildError("it has no pattern.")
    for pattern in patterns:
        if not pattern or not is_inside(pattern):
            raise BuildError(f"{pattern!r} must be relative, with no '..'.")
        with prefixed(f"cannot look for {pattern}", OSError):
            found = globs.noted_files(root, pattern, *generated)
        parts = Path(pattern).parts
        found += [
            name
            for name in coming
            if (parts[:1] == ("build",) or not name.startswith("build/"))
            and globs.would_match(parts, name.split("/"))[0]
        ]
        if not found:
            raise BuildError(f"no file matches {pattern}.")
        names += sorted(found)
    return list(dict.fromkeys(names))


def still(root: Path, patterns: Sequence[str], names: list[str]) -> Lazy:
    """An empty input, which fails if a task that ran since the rule was read has changed the matches."""

    def check() -> dict[str, str]:
        if changed := sorted(set(files(root, patterns)) ^ set(names)):
            raise BuildError(
                f"foreach matches other files since the build began ({listed(changed, 3)}). Build again."
            )
        return {}

    return Lazy(check, [Files(".", patterns)], is_recheck=True)


def label(file: str) -> str:
    """The end of its stage's name, in which doit allows no `=` or `*`."""
    return file.replace("%", "%25").replace("=", "%3D").replace("*", "%2A")
