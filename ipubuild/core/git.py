"""Runs git on the repository that a folder lies in, whoever started this build."""

import io
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from ipubuild.core.errors import BuildError

# Git sets these for a hook. They name the repository, its index or its work tree, wherever git is then run.
_GITS_OWN = (
    *("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_IMPLICIT_WORK_TREE", "GIT_PREFIX", "GIT_INDEX_FILE"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_QUARANTINE_PATH", "GIT_NAMESPACE"),
    *("GIT_GRAFT_FILE", "GIT_SHALLOW_FILE", "GIT_REPLACE_REF_BASE", "GIT_NO_REPLACE_OBJECTS", "GIT_CONFIG"),
    *("GIT_LITERAL_PATHSPECS", "GIT_GLOB_PATHSPECS", "GIT_NOGLOB_PATHSPECS", "GIT_ICASE_PATHSPECS"),
)


def git(folder: Path, *arguments: str, **environment: str) -> str:
    return os.fsdecode(_run(folder, arguments, environment))


def contents(folder: Path, names: Sequence[str]) -> Iterator[bytes | None]:
    """Gives the bytes of each `COMMIT:PATH`, or None if that is no file. One process reads them all."""
    output = io.BytesIO(_run(folder, ["cat-file", "--batch"], {}, os.fsencode("\n".join(names))))
    for _ in names:
        *_, kind, size = output.readline().split()
        data = output.read(int(size) + 1)[:-1] if size.isdigit() else None
        yield data if kind == b"blob" else None


def is_shallow(folder: Path) -> bool:
    return git(folder, "rev-parse", "--is-shallow-repository").strip() == "true"


def git_path(folder: Path, option: str) -> Path:
    """Such as `--show-toplevel`."""
    return (folder / git(folder, "rev-parse", option).removesuffix("\n")).resolve()


def without_git() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _GITS_OWN}


def _run(folder: Path, arguments: Sequence[str], environment: dict[str, str], given: bytes = b"") -> bytes:
    try:
        done = subprocess.run(
            ["git", *arguments], input=given, cwd=folder, env=without_git() | environment, capture_output=True
        )
    except FileNotFoundError:
        raise BuildError("git is not installed.") from None
    if done.returncode:
        raise BuildError(f"git says: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
