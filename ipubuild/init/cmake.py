"""The rule for a CMake project."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ipubuild.init.survey import Rule, ask, copied, sources

FILES = ("CMakeLists.txt",)
_LINKED = "EXECUTABLE", "STATIC_LIBRARY", "SHARED_LIBRARY", "MODULE_LIBRARY"
_API = ".cmake/api/v1"


def draft(root: Path, left_out: list[str]) -> Rule:
    folder = "cmake-out" if (root / "out").exists() and "out" not in left_out else "out"
    rule = Rule([], left_out, tools=["cmake", "ninja" if shutil.which("ninja") else "make"], scratch=folder)
    rule.run = ["sh", "-ec", f"{shlex.join(_configure(rule))}; cmake --build {folder}"]
    if (root / "CMakeCache.txt").exists():
        rule.exclude = [*left_out, "CMakeCache.txt", "**/CMakeFiles"]
    return rule


def _configure(rule: Rule) -> list[str]:
    generator = "Ninja" if "ninja" in rule.tools else "Unix Makefiles"
    # With $ORIGIN, a delivered program finds the libraries that are delivered with it.
    settings = "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"
    return ["cmake", "-S", ".", "-B", rule.scratch, "-G", generator, *settings]


def complete(root: Path, rule: Rule) -> None:
    """The outputs are the programs and libraries of the default target, with their version links."""
    with copied(root, [*sources(root, rule.exclude), *rule.optional]) as copy:
        build = copy / rule.scratch
        (build / _API / "query").mkdir(parents=True)
        (build / _API / "query/codemodel-v2").touch()
        ask(copy, *_configure(rule))
        # CMake's own answer does not say which targets are excluded from the default one.
        dry_run = ["ninja", "-t", "commands"] if "ninja" in rule.tools else ["make", "-nki"]
        commands = ask(build, *dry_run, may_fail=True)
        files = {
            os.path.relpath(build / file, copy)
            for target in _targets(build / _API / "reply")
            if target["type"] in _LINKED and f"CMakeFiles/{target['name']}.dir/" in commands
            for file in _with_links(Path(target["artifacts"][0]["path"]), commands)
        }
    rule.outputs = sorted(file for file in files if not file.startswith("../"))


def _targets(reply: Path) -> Iterator[Any]:
    for model in reply.glob("codemodel-v2-*.json"):
        for target in json.loads(model.read_bytes())["configurations"][0]["targets"]:
            yield json.loads((reply / target["jsonFile"]).read_bytes())


def _with_links(file: Path, commands: str) -> list[Path]:
    for words in re.findall(r"cmake_symlink_\w+ ([^&\n]+)", commands):
        if file.name in (names := [Path(word).name for word in shlex.split(words)]):
            return [file.with_name(name) for name in names]
    return [file]
