"""Who made a record, where, and from which commit. None of it is in a key."""

import getpass
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ipubuild.core.errors import BuildError
from ipubuild.core.git import git

_WRITTEN_BY_BUILDS = ("build", ".doit.db*", "*__pycache__*")


def current(root: Path, store: Path, anonymous: bool) -> dict[str, Any]:
    """It has `user`, `host`, `commit` and `dirty`, as far as they are known."""
    origin: dict[str, Any] = {"host": os.uname().nodename}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        origin["user"] = getpass.getuser()
    with suppress(BuildError):  # Nor need there be git, or a commit.
        commit = git(root, "rev-parse", "--verify", "HEAD").strip()
        ignored = [f":(exclude){pattern}" for pattern in _WRITTEN_BY_BUILDS]
        ignored += [f":(exclude,literal){store}"] if store.is_relative_to(root) else []
        status = ["--no-optional-locks", "status", "--porcelain", "--untracked-files=normal"]
        origin |= {"commit": commit, "dirty": bool(git(root, *status, "--", ":/", *ignored))}
    return without_names(origin) if anonymous else origin


def without_names(origin: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in origin.items() if name not in ("user", "host")}


def described(origin: Mapping[str, Any]) -> str:
    """Such as ` by zoe on build-3, at commit 6e09550... (dirty)`."""
    text = "".join(
        f" {word} {origin[name]}" for word, name in [("by", "user"), ("on", "host")] if name in origin
    )
    if "commit" in origin:
        text += f", at commit {origin['commit']} ({'dirty' if origin.get('dirty') else 'clean'})"
    return text
