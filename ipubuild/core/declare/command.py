"""Declares a stage that runs an outside program."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ipubuild.core import globs
from ipubuild.core.declare import placeholders
from ipubuild.core.declare.inputs import Files, Merged, Tool
from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.files import is_inside


def command(
    name: str,
    run: Sequence[str],
    *,
    inputs: Sequence[str] = (),
    optional: Sequence[str] = (),
    exclude: Sequence[str] = (),
    outputs: Sequence[str] = (),
    needs: Sequence[Any] = (),
    tools: Sequence[str] | Mapping[str, str] | None = None,
    env: Sequence[str | Mapping[str, str]] | Mapping[str, str] = (),
    pool: str = "program",
    subject: Sequence[str] | None = None,
    scratch: str | Mapping[str, Any] | None = None,
    exclusive: str | None = None,
    after: Sequence[str] = (),
    secrets: Sequence[str] = (),
    trace: bool = True,
    network: bool | None = None,
    cpu: bool = False,
    shared: bool = True,
    timeout: str | None = None,
    retries: int = 0,
    cores: int = 1,
    memory: str | None = None,
    figures: Sequence[str] | Mapping[str, str] = (),
) -> Stage:
    """A stage that runs a program. The arguments are the settings of a `[stage.NAME]` table in a rule."""
    named = dict(tools) if isinstance(tools, Mapping) else {}
    paths = {"inputs": inputs, "optional": optional, "exclude": exclude, "outputs": outputs}
    paths["subject"] = subject or ()
    for label, items in (paths | {"run": run, "tools": [*named.values()] or tools or ()}).items():
        if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
            raise BuildError(f"{name}: {label} must be a list of strings, not {items!r}.")
    if not run or not run[0]:
        raise BuildError(f"{name}: run must name a program.")
    if not outputs and pool != "verdict":
        raise BuildError(f"{name} has no outputs. If only its success matters, make it a verdict.")
    if subject is not None and (pool != "verdict" or not subject):
        raise BuildError(f'{name}: subject lists the files that a stage with pool = "verdict" judges.')
    for path in (path for items in paths.values() for path in items):
        if not path or not is_inside(path):
            raise BuildError(f"{name}: {path!r} must be relative, with no '..'. Outside files go in tools.")
    if "." in map(os.path.normpath, outputs):
        raise BuildError(f"{name}: an output is a file or folder inside the working folder, not all of it.")
    for tool, path in named.items():
        if not re.fullmatch(r"[A-Za-z_][\w-]*", str(tool), re.ASCII) or not path:
            raise BuildError(f"{name}: a tool needs a path, and a name of letters, digits, '_' and '-'.")
    passed, settings = _variables(name, env)
    placeholders.refuse_misspelt([run, settings], named, name)
    # Whether it is found in the working folder: a project's script, or what a needed stage made.
    is_local = "/" in run[0] and is_inside(placeholders.filled(run[0], dict.fromkeys(named, "/")))
    args = {
        "inputs": Files(".", inputs, [*optional, *([globs.quoted(run[0])] if is_local else [])], exclude),
        "needs": Merged(needs),
        "tools": {tool: Tool(path) for tool, path in named.items()} or [Tool(tool) for tool in tools or ()],
        "program": None if is_local else Tool(run[0]),
    }
    return Stage(
        name,
        Command(tuple(run), tuple(map(os.path.normpath, outputs)), settings, tuple(subject or ())),
        args,
        pool=pool,
        env=passed,
        scratch=scratch,
        exclusive=exclusive,
        shared=shared,
        trace=trace,
        network=network,
        cpu=cpu,
        after=after,
        secrets=secrets,
        timeout=timeout,
        retries=retries,
        cores=cores,
        memory=memory,
        figures=figures,
    )


def _variables(stage: str, env: object) -> tuple[tuple[str, ...], dict[str, str]]:
    """Returns the names of those that are passed on, and the values of those that are fixed."""
    items = env if isinstance(env, list | tuple) else [env]
    passed = tuple(item for item in items if isinstance(item, str))
    tables = [item for item in items if isinstance(item, Mapping)]
    fixed = [pair for table in tables for pair in table.items()]
    is_text = all(isinstance(text, str) for pair in fixed for text in pair)
    if isinstance(env, str) or len(passed) + len(tables) < len(items) or not is_text:
        raise BuildError(f"{stage}: env must be a table of strings, or a list of names and such tables.")
    names = [*dict.fromkeys(passed), *(name for name, _ in fixed)]
    if odd := [name for name in names if not name or "=" in name]:
        raise BuildError(f'{stage}: {odd[0]!r} cannot name a variable. Give a value as {{ NAME = "value" }}.')
    if twice := [name for name, _ in fixed if names.count(name) > 1]:
        raise BuildError(f"{stage}: env has {twice[0]} twice.")
    return passed, dict(fixed)
