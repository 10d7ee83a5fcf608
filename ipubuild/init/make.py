"""The rule for a project with a Makefile.

All inputs have one date, so make takes a product that is among them for up to date. None may be an input.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ipubuild.core.files import is_inside
from ipubuild.core.globs import quoted
from ipubuild.init.survey import Rule, Unknown, ask, copied, sources

FILES = ("GNUmakefile", "makefile", "Makefile")
_NEVER_FILES = "all", "default", "build", "help"  # Many Makefiles do not say that these are phony.
_BY_PRODUCTS = ".o", ".d"
_LIBRARIES = {".a", ".so", ".la", ".lo"}  # They are never sources, but a project may ship some.
_DATABASE = re.compile(r"(?ms)^# Make data base.*?^# Finished Make data base")
_READING = re.compile(r"(?m)^ *[-s]?include .*|^(?!\t).*\$[({](?:shell|file|wildcard) .*")
_HIDDEN = re.compile(r"(?<![\w.*%/)}-])(?:[\w.-]+/)*\.\w[\w./-]*")


class _Target(NamedTuple):
    needs: list[str]
    is_made: bool  # It is a file with a recipe.


@dataclass
class _Build:
    """What make and its sub-makes would do. Names start at the project."""

    made: set[str] = field(default_factory=set)
    outputs: set[str] = field(default_factory=set)  # With the phony targets that lead to them.
    read: set[str] = field(default_factory=set)
    included: set[str] = field(default_factory=set)  # The hidden makefiles, even those that are absent.
    configures: bool = False  # A makefile or a setting has a recipe, as with automake.
    is_whole: bool = True  # The dry run followed every sub-make.


def draft(root: Path, left_out: list[str]) -> Rule:
    return Rule(["make"], [*left_out, "**/*.o"])


def complete(root: Path, rule: Rule) -> None:
    """The outputs are the first files on each path from the default goal."""
    build, files = _from_clean(root, {*sources(root, rule.exclude), *rule.optional})
    made = build.made - _folders(build.made | files)
    rule.outputs = sorted(made & build.outputs)
    inner = made - build.outputs
    kept = [Path(name) for name in files if not name.endswith(_BY_PRODUCTS)]
    rule.optional = sorted(filter(_is_unseen, {*map(str, kept), *(build.included - made)}))
    folders = {Path(name).parts[0] for name in inner or made if "/" in name and build.is_whole}
    folders -= {file.parts[0] for file in kept}
    rule.scratch = max(
        sorted(folders), key=lambda top: sum(name.startswith(f"{top}/") for name in made), default=""
    )
    # A pattern also covers the products of sources that are added later.
    suffixes = {".o", *(_LIBRARIES - {file.suffix for file in kept})}
    loose = [Path(name) for name in inner if Path(name).parts[0] != rule.scratch]
    rule.exclude += sorted(f"**/*{suffix}" for suffix in suffixes)
    rule.exclude += sorted(quoted(str(each)) for each in loose if each.suffix not in suffixes)
    # This covers every other product. But it would configure again, or `mkdir` a folder of sources.
    is_configured = build.configures or any(file.name == "Makefile.in" for file in kept)
    if not rule.scratch and not is_configured and build.made.isdisjoint(_folders(files)):
        rule.run.append("--always-make")


def _from_clean(root: Path, given: set[str]) -> tuple[_Build, set[str]]:
    """Returns the build and its sources.

    A product can hide a sub-make, and a hidden file can name others, so it asks until nothing changes.
    """
    build, files = _Build(), given
    while True:
        with copied(root, sorted(files)) as copy:
            _dry_run(copy, build)
        unseen = {name for name in build.read if _is_unseen(name) and not name.endswith(_BY_PRODUCTS)}
        found = (given | {name for name in unseen if (root / name).is_file()}) - build.made
        if found == files:
            if not build.outputs:
                raise Unknown("make finds no default goal")
            return build, files
        files = found


def _dry_run(copy: Path, build: _Build) -> None:
    # With a path for $(MAKE), a bare `make` among the commands is one that the dry run does not follow.
    options = "--dry-run", "--keep-going", "--print-data-base", f"MAKE={shutil.which('make')}"
    printed = ask(copy, "make", *options, may_fail=True)
    commands = re.sub(r"(?m)^#.*", "", _DATABASE.sub("", printed))
    build.is_whole = not re.search(r"(?<![\w./-])g?make(?![\w./:\[-])", commands)
    for database in _DATABASE.findall(printed):  # The top make's is the last.
        _add(copy, database, commands, build)


def _add(copy: Path, database: str, commands: str, build: _Build) -> None:
    def variable(name: str) -> str:
        return "".join(re.findall(rf"(?m)^{re.escape(name)} :?= +(.*)", database)[:1])

    def named(words: Iterable[str]) -> list[str]:
        return [os.path.relpath(folder / word, copy) for word in words]

    folder = copy / variable("CURDIR")
    targets = dict(_targets(database.partition("\n# Files\n")[2], named))
    goals = named((variable("MAKECMDGOALS") or variable(".DEFAULT_GOAL")).split())
    makefiles = named(variable("MAKEFILE_LIST").split())
    # An included file that is made from others is a product. The other makefiles are the user's.
    products = [name for name in makefiles[1:] if name in targets and targets[name].needs]
    products = [name for name in products if Path(name).name not in (*FILES, ".config")]
    settings = _reached(targets, [name for name in makefiles if name not in products], through_files=True)
    # autoheader's template is shipped with them.
    settings |= {name for name in targets if name.endswith(".h.in")}
    recipes = {name for name, target in targets.items() if target.is_made and is_inside(name)}
    reached = _reached(targets, [*goals, *products], through_files=True)
    build.made |= (reached & recipes) - settings
    build.outputs = _reached(targets, goals, through_files=False)
    build.configures |= not recipes.isdisjoint(settings)
    texts = [(copy / name).read_text("utf-8", "replace") for name in makefiles if (copy / name).is_file()]
    reading = _READING.findall("\n".join(texts))
    included = named(_HIDDEN.findall("\n".join(line for line in reading if "$" not in line)))
    build.included |= set(filter(is_inside, included))
    missing = re.findall(r"(?m)^([^#\s][^:\n]*):\n(?:#.*\n)*?#  Failed to be updated", database)
    words = named([*missing, *_HIDDEN.findall("\n".join([commands, *reading]))])
    build.read |= set(filter(is_inside, [*reached, *settings, *words]))


def _targets(database: str, named: Callable[[list[str]], list[str]]) -> Iterator[tuple[str, _Target]]:
    for entry in database.split("\n\n"):
        if found := re.search(r"(?m)^([^#\s][^:\n]*)::?((?: [^=\n]*)?)\n#  ", entry):
            is_file = "#  Phony target" not in entry and found[1] not in _NEVER_FILES
            name, *needs = named([found[1], *(word for word in found[2].split() if word != "|")])
            yield name, _Target(needs, is_file and "#  recipe to execute" in entry)


def _reached(targets: dict[str, _Target], goals: list[str], through_files: bool) -> set[str]:
    reached, pending = set(), list(goals)
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            if name in targets and (through_files or not targets[name].is_made):
                pending += targets[name].needs
    return reached


def _folders(names: set[str]) -> set[str]:
    return {str(folder) for name in names for folder in Path(name).parents}


def _is_unseen(name: str) -> bool:
    """Says whether `*` skips a file that a stage can have."""
    return (name.startswith("build/") or "/." in f"/{name}") and not name.startswith(".git/")
