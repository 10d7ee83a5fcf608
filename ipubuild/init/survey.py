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
from ipubuild.core.errors import BuildError
from ipubuild.core.git import git
from ipubuild.core.tables import read_toml

# What ipubuild writes in build/, beside the deliveries.
REPORTS = ".*.delivered", "*.report.html", "compare.json", "gate.*", "last-run.json"
_RULE_KEYS = {"stage", "model", "graph", "onnx"}  # Every rule has one.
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

    def text(self, target: str, ours: list[str]) -> str:
        loose = [globs.quoted(each) for each in self.outputs if Path(each).parts[0] != self.scratch]
        exclude = [*ours, *filter(None, [globs.quoted(self.scratch)]), *self.exclude, *loose]
        lines = [
            f"# `doit build:{target}` runs this in a copy of the inputs, and writes build/{target}/.",
            "[stage.build]",
            _setting("run", self.run),
            'inputs = ["*"]  # All but hidden files and build/. Only the files that it reads are in the key.',
            _setting("exclude", list(dict.fromkeys(exclude))),
        ]
        # A folder in build/ is named whole, so that it brings the files that are added later.
        optional = [
            Path(*Path(name).parts[: 2 if name.startswith("build/") else None]) for name in self.optional
        ]
        lists = {
            "optional": [globs.quoted(str(each)) for each in dict.fromkeys(optional)],
            "tools": self.tools,
        }
        lines += [_setting(name, each) for name, each in lists.items() if each]
        if self.scratch:
            lines.append(f"scratch = {_string(self.scratch)}  # It is kept between runs.")
        else:
            drop = " Drop --always-make." if "--always-make" in self.run else ""
            lines.append(f'# scratch = "obj"  # If the objects go in one folder, this keeps it.{drop}')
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
    with suppress(BuildError):
        names = git(root, "ls-files", "-zoi", "--exclude-standard", "--directory").split("\0")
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


def dangling(root: Path, left_out: list[str]) -> list[str]:
    """Returns patterns for the links that lead nowhere, which no stage can have as inputs."""
    return [globs.quoted(name) for name in sources(root, left_out) if not (root / name).exists()]


def delivered(root: Path) -> list[str]:
    """Returns the targets that have been delivered to build/."""
    return [mark.stem[1:] for mark in root.glob("build/.*.delivered")]


def in_build(root: Path) -> list[str]:
    """Returns the sources in build/: what git tracks or, if no tool has built there, does not ignore."""
    written = [*REPORTS, *map(globs.quoted, delivered(root))]
    files = globs.matches_but(root, "build/*", (), [f"build/{each}" for each in written])
    names = [each.name for each in files if each.path.is_file()]
    is_built = any(name.endswith((".o", *_MARKS)) for name in names)
    with suppress(BuildError):
        if tracked := git(root, "ls-files", "-z", "build/").split("\0")[:-1]:
            return tracked
        seen = set(git(root, "ls-files", "-zo", "--exclude-standard", "build/").split("\0"))
        names = [name for name in names if name in seen]
    return [] if is_built else names


def strangers(root: Path) -> list[str]:
    """Returns the files in rules/ that are named as rules or locks are, but are the project's own."""
    rules = set()
    for file in root.glob("rules/*.toml"):
        with suppress(BuildError):
            rules |= {file.stem} if _RULE_KEYS & read_toml(file).keys() else set()
    files = (file for file in root.glob("rules/[!.]*") if file.suffix in (".toml", ".lock"))
    return sorted(f"rules/{file.name}" for file in files if file.stem.partition("@")[0] not in rules)


def ours(root: Path, target: str) -> list[str]:
    """Returns patterns for ipubuild's own files."""
    stems = ["*"]
    if own := strangers(root):
        rules = [file for file in root.glob("rules/[!.]*.toml") if f"rules/{file.name}" not in own]
        stems = sorted({target, *(globs.quoted(file.stem) for file in rules)})
    files = [f"rules/{stem}.{suffix}" for stem in stems for suffix in ("toml", "lock")]
    return ["dodo.py", *files, "cache/policy.toml"]


def sources(root: Path, left_out: list[str]) -> list[str]:
    """Returns the files that `*` matches, but for those that these patterns do."""
    found = globs.matches_but(root, "*", {(root / folder).resolve() for folder in _UNSEEN}, left_out)
    return [each.name for each in found if not each.real]


@contextmanager
def copied(root: Path, files: list[str]) -> Iterator[Path]:
    """Gives a temporary copy of the project, because even a dry run may write beside the sources."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder).resolve()
        for name in files:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # Git may list a file that was removed.
                shutil.copy2(root / name, copy / name)
        yield copy
