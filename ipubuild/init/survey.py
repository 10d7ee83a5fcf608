"""What the rules for cargo, CMake and make have in common: the inputs, asking the tool, and the text."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ipubuild.core import globs

_OURS = "dodo.py", "rules/*.toml", "rules/*.lock", "cache/policy.toml"
_UNSEEN = "build", "cache/store"  # Wildcards skip them.
_MARKS = "CMakeCache.txt", "CACHEDIR.TAG", "pyvenv.cfg"  # Each shows that a tool wrote its folder.
_PATIENCE = 300  # Seconds.
_WIDTH = 110


class Unknown(Exception):
    """Says why the outputs cannot be found."""


@dataclass
class Rule:
    run: list[str]
    exclude: list[str]
    optional: list[str] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    scratch: str = ""
    outputs: list[str] = field(default_factory=list)

    def text(self, target: str) -> str:
        loose = [globs.quoted(each) for each in self.outputs if Path(each).parts[0] != self.scratch]
        exclude = [*_OURS, *filter(None, [globs.quoted(self.scratch)]), *self.exclude, *loose]
        lines = [
            f"# `doit build:{target}` runs this in a copy of the inputs, and writes build/{target}/.",
            "[stage.build]",
            _setting("run", self.run),
            'inputs = ["*"]  # All but hidden files and build/. Only the files that it reads are in the key.',
            _setting("exclude", list(dict.fromkeys(exclude))),
        ]
        lines += [_setting(name, each) for name in ("optional", "tools") if (each := getattr(self, name))]
        if self.scratch:
            lines.append(f"scratch = {_string(self.scratch)}  # It is kept between runs.")
        else:
            lines.append('# scratch = "obj"  # If the objects go in one folder, this keeps it between runs.')
        if not self.outputs:
            lines += [
                '# FILL IN the files that the command writes and you want, such as ["bin/app"].',
                "# Add to `exclude` whatever a build by hand leaves among the sources.",
            ]
        return "\n".join([*lines, _setting("outputs", self.outputs), ""])


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _setting(name: str, values: list[str]) -> str:
    line = f"{name} = [{', '.join(map(_string, values))}]"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"{name} = [", *(f"    {_string(value)}," for value in values), "]"])


def ask(folder: Path, *command: str, may_fail: bool = False) -> str:
    """Returns what a tool prints."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"LC_ALL": "C", "MAKEFLAGS": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PATIENCE,
        )
    except OSError as error:
        raise Unknown(f"{command[0]} cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise Unknown(f"{command[0]} gave no answer in {_PATIENCE} seconds") from None
    if done.returncode and not may_fail:
        raise Unknown(f"{command[0]} failed:\n{done.stderr.strip()}")
    return done.stdout


def generated(root: Path) -> list[str]:
    """Returns patterns for the folders that hold no source: those that git ignores, or a tool has marked."""
    found = set()
    with suppress(Unknown):
        names = ask(root, "git", "ls-files", "-zoi", "--exclude-standard", "--directory").split("\0")
        # git also lists a folder that merely holds nothing but ignored files, and then lists those too.
        folders = [name for name in names if name.endswith("/") and name != "./"]
        found = {Path(name) for name in folders if sum(each.startswith(name) for each in names) == 1}
    for pattern in (f"{above}/{mark}" for mark in _MARKS for above in ("*", "*/*")):
        found |= {file.parent.relative_to(root) for file in root.glob(pattern)}
    unseen = set(map(Path, _UNSEEN))
    return sorted(
        globs.quoted(str(folder))
        for folder in found - unseen
        if (found | unseen).isdisjoint(folder.parents)
        and not any(part.startswith(".") or part == "__pycache__" for part in folder.parts)
    )


def sources(root: Path, left_out: list[str]) -> list[str]:
    """Returns the files that `*` matches, outside these folders."""
    folders = [*_UNSEEN, *map(globs.unquoted, left_out)]
    return globs.files(root, "*", {(root / folder).resolve() for folder in folders})


@contextmanager
def copied(root: Path, files: list[str]) -> Iterator[Path]:
    """Gives a temporary copy of the project, because even a dry run may write beside the sources."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder).resolve()
        for name in files:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # The build reports a dangling link.
                shutil.copy2(root / name, copy / name)
        yield copy
