"""The rule for a project with a Makefile."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ipubuild.core.files import is_inside
from ipubuild.core.globs import quoted
from ipubuild.init.survey import Rule, Unknown, ask, copied, sources

FILES = ("GNUmakefile", "makefile", "Makefile")
_NEVER_FILES = "all", "default", "build", "help"  # Many Makefiles do not say that these are phony.
_BY_PRODUCTS = ".o", ".d"


class _Target(NamedTuple):
    needs: list[str]
    is_made: bool  # It is a file with a recipe.


def draft(root: Path, left_out: list[str]) -> Rule:
    """A file from a build by hand would look up to date, so none may be an input."""
    return Rule(["make"], [*left_out, "**/*.o"])


def complete(root: Path, rule: Rule) -> None:
    """The outputs are the first files on each path from the default goal."""
    files = sources(root, rule.exclude)
    with copied(root, files) as copy:
        database = ask(copy, "make", "--dry-run", "--keep-going", "--print-data-base", may_fail=True)
    # Any sub-make's comes first.
    database = database.rpartition("\n# Make data base")[2].replace(f"{copy}/", "")
    if not (goal := re.search(r"(?m)^\.DEFAULT_GOAL :?= (\S+)", database)):
        raise Unknown("make finds no default goal")
    targets = dict(_targets(database.partition("\n# Files\n")[2]))
    made = _made(targets, goal[1], through_files=True)
    made -= {str(folder) for name in made for folder in Path(name).parents}
    rule.outputs = sorted(made & _made(targets, goal[1], through_files=False))
    inner = made - set(rule.outputs)
    kept = [Path(name) for name in files if name not in made and not name.endswith(_BY_PRODUCTS)]
    folders = {Path(name).parts[0] for name in inner or made if "/" in name}
    folders -= {file.parts[0] for file in kept}
    rule.scratch = max(
        sorted(folders), key=lambda top: sum(name.startswith(f"{top}/") for name in made), default=""
    )
    # A pattern also covers the objects of sources that are added later.
    taken = {"", *(file.suffix for file in kept)}
    loose = [Path(name) for name in inner if Path(name).parts[0] != rule.scratch]
    rule.exclude += sorted(
        {quoted(str(each)) if each.suffix in taken else f"**/*{each.suffix}" for each in loose}
    )


def _targets(database: str) -> Iterator[tuple[str, _Target]]:
    for entry in database.split("\n\n"):
        if found := re.search(r"(?m)^([^#\s][^:\n]*)::?((?: [^=\n]*)?)\n#  ", entry):
            is_file = "#  Phony target" not in entry and found[1] not in _NEVER_FILES
            needs = [os.path.normpath(name) for name in found[2].split() if name != "|"]
            yield os.path.normpath(found[1]), _Target(needs, is_file and "#  recipe to execute" in entry)


def _made(targets: dict[str, _Target], goal: str, through_files: bool) -> set[str]:
    reached, pending = set(), [os.path.normpath(goal)]
    while pending:
        if (name := pending.pop()) in targets and name not in reached and name not in FILES:
            reached.add(name)
            if through_files or not targets[name].is_made:
                pending += targets[name].needs
    return {name for name in reached if targets[name].is_made and is_inside(name)}
