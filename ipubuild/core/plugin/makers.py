"""Finds the tasks that write a stage's inputs: ordinary ones by their targets, `build:U` by its folder."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ipubuild.core import globs, observed
from ipubuild.core.declare.inputs import File, Files, Function, Lazy, Merged, Sections, Tool
from ipubuild.core.declare.project import Project
from ipubuild.core.declare.stage import Output, Stage

_WILD = re.compile(r"[*?[]")
_MODULE = re.compile(r"(/__init__)?(\.py|(\.[\w-]+)?\.so)$")
_OPAQUE = (str, int, float, type(None), Stage, Output)
# By task: whether the input names its file. If not, the input is a folder or a glob that takes the file in.
Found = dict[str, bool]


class Makers:
    def __init__(self, project: Project, imports: Callable[[str], Collection[str]]) -> None:
        """`imports` gives the names of the modules that a module may import, directly or not."""
        self._root, self._imports = str(project.root), imports
        self._real_folder = cache(observed.real)
        self._of_pattern, self._of_tool = cache(self._matching), cache(self._finding)
        self._build = observed.real(f"{self._root}/build")
        self._made = {f"{self._build}/{name}": f"build:{name}" for name in project.names()}
        self._modules: dict[str, str] = {}  # The task for each path that may be a module's, less its suffix.
        for path, task in project.made.items():
            self._made[self._real(path)] = task
            if _MODULE.search(path) or not (Path(path).suffix or observed.is_file(path)):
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
        self._add(stage.args, found)
        if isinstance(stage.function, str):
            _merge(self._of_code(stage.function), found)
        return found

    def _add(self, value: Any, found: Found) -> None:
        if isinstance(value, _OPAQUE):
            return
        if isinstance(value, Files):
            for pattern in (*value.patterns, *value.optional):
                _merge(self._of_pattern(str(value.folder), pattern), found)
        elif isinstance(value, File):
            _merge(self._of_pattern(str(value.path), ""), found)
        elif isinstance(value, Tool):
            _merge(self._of_tool(str(value.name)), found)
        elif isinstance(value, Function):
            _merge(self._of_code(value.name), found)
        elif isinstance(value, Sections):
            self._add(value.files, found)
        elif isinstance(value, Lazy | Merged):
            self._add(value.reads if isinstance(value, Lazy) else value.folders, found)
        elif isinstance(value, (list, tuple, Mapping)):
            for item in value.values() if isinstance(value, Mapping) else value:
                self._add(item, found)

    def _finding(self, tool: str) -> Found:
        found: Found = {}
        for folder in "", *([] if "/" in tool else os.get_exec_path()):
            _merge(self._matching(os.path.join(folder, tool), ""), found)  # noqa: PTH118
        return found

    def _of_code(self, function: str) -> Found:
        module = function.partition(":")[0]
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
        if name in ("", ".", "..") or observed.is_link(path):
            return observed.real(path)
        return f"{self._real_folder(folder).rstrip('/')}/{name}"


def _merge(more: Found, found: Found) -> None:
    for task, is_named in more.items():
        found[task] = is_named or found.get(task, False)


def _takes_in(wildcards: Sequence[str], path: str, names: Sequence[str]) -> bool:
    """Says whether they could match a target, or what it holds. Until it exists, it may be a folder."""
    is_match, further = globs.would_match(wildcards, names)
    if is_match or observed.lexists(path):
        return is_match or (bool(further) and observed.is_dir(path))
    return bool(further) and not ("**" in further and globs.is_like_a_file(path))
