"""Finds the tasks that write a stage's inputs: ordinary ones by their targets, `build:U` by its folder."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ipubuild.core import globs
from ipubuild.core.declare.inputs import File, Files, Function, Lazy, Merged, Sections, Tool
from ipubuild.core.declare.project import Project
from ipubuild.core.declare.stage import Stage

_WILD = re.compile(r"[*?[]")
_MODULE = re.compile(r"(/__init__)?(\.py|(\.[\w-]+)?\.so)$")
# By task: whether the input names its file. If not, the input is a folder or a glob that takes the file in.
Found = dict[str, bool]


class Makers:
    def __init__(self, project: Project, imports: Callable[[str], Collection[str]]) -> None:
        """`imports` gives the names of the modules that a module may import, directly or not."""
        self._root, self._imports = str(project.root), imports
        self._real_folder, self._of_pattern = cache(os.path.realpath), cache(self._matching)
        self._build = self._real(f"{self._root}/build")
        self._made = {f"{self._build}/{name}": f"build:{name}" for name in project.names()}
        self._modules: dict[str, str] = {}  # The task for each path that may be a module's, less its suffix.
        for path, task in project.made.items():
            self._made[self._real(path)] = task
            if _MODULE.search(path) or not (Path(path).suffix or os.path.isfile(path)):  # noqa: PTH113
                self._modules[_MODULE.sub("", path)] = task
        self._of_python = [task for path, task in project.made.items() if _MODULE.search(path)]
        on_path = {self._real(os.path.join(self._root, each)) for each in sys.path}  # noqa: PTH118
        self._of_python_path = [self._made[path] for path in sorted(on_path & self._made.keys())]
        self._below = defaultdict(list)
        for path in self._made:
            for folder in Path(path).parents:
                self._below[str(folder)].append(path)

    def of(self, stage: Stage) -> Found:
        found: Found = {}
        code = [Function(stage.function)] if isinstance(stage.function, str) else []
        for each in self._of_input([stage.args, code]):
            found |= {task: is_named or found.get(task, False) for task, is_named in each.items()}
        return found

    def _of_input(self, value: Any) -> Iterator[Found]:
        if isinstance(value, Files):
            for pattern in (*value.patterns, *value.optional):
                yield self._of_pattern(str(value.folder), pattern)
        elif isinstance(value, File):
            yield self._of_pattern(str(value.path), "")
        elif isinstance(value, Tool):
            folders = [] if "/" in str(value.name) else os.get_exec_path()
            yield from (self._of_pattern(os.path.join(each, value.name), "") for each in ("", *folders))  # noqa: PTH118
        elif isinstance(value, Function):
            yield self._of_code(value.name.partition(":")[0])
        elif isinstance(value, Sections):
            yield from self._of_input(value.files)
        elif isinstance(value, Lazy | Merged):
            yield from self._of_input(value.reads if isinstance(value, Lazy) else value.folders)
        elif isinstance(value, list | tuple | Mapping):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from () if isinstance(item, str | int | float | Stage) else self._of_input(item)

    def _of_code(self, module: str) -> Found:
        if not (self._modules or self._of_python_path) or module.startswith("ipubuild."):
            return {}
        endings = tuple(f"/{name.replace('.', '/')}" for name in self._imports(module))
        tasks = [task for path, task in self._modules.items() if path.endswith(endings)]
        # What a generated module imports is not known until it has been made.
        return dict.fromkeys([*tasks, *(self._of_python if tasks else ()), *self._of_python_path], False)

    def _matching(self, top: str, pattern: str) -> Found:
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        plain = next((at for at, part in enumerate(parts) if _WILD.search(part)), len(parts))
        start = self._real(os.path.join(self._root, os.path.expanduser(top), *parts[:plain]))  # noqa: PTH111, PTH118
        found = {
            self._made[path]: False
            for path in self._below.get(start, ())
            if _takes_in(parts[plain:], path, path[len(start) + 1 :].split("/"))
            and (f"{start}/".startswith(f"{self._build}/") or not path.startswith(f"{self._build}/"))
        }
        while start and start not in self._made:
            start = start.rpartition("/")[0]
        return found | ({self._made[start]: True} if start else {})

    def _real(self, path: str) -> str:
        """Most inputs share their folders, and few are links."""
        folder, name = os.path.split(path)
        if name in ("", ".", "..") or os.path.islink(path):  # noqa: PTH114
            return os.path.realpath(path)
        return f"{self._real_folder(folder).rstrip('/')}/{name}"


def _takes_in(wildcards: Sequence[str], path: str, names: Sequence[str]) -> bool:
    """Says whether they could match a target, or what it holds. Until it exists, it may be a folder."""
    is_match, further = globs.would_match(wildcards, names)
    if is_match or os.path.lexists(path):
        return is_match or (bool(further) and os.path.isdir(path))  # noqa: PTH112
    return bool(further) and not ("**" in further and globs.is_like_a_file(path))
