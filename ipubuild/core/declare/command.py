"""Declares a stage that runs an outside program."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ipubuild.core import globs
from ipubuild.core.declare.inputs import Files, Merged, Tool
from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.files import is_inside


def command(
    name: str,
    run: Sequence[str],
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    needs: Sequence[Any] = (),
    tools: Sequence[str] | None = None,
    env: Sequence[str] | Mapping[str, str] = (),
    pool: str = "program",
    scratch: str | None = None,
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
) -> Stage:
    """A stage that runs a program. The arguments are the settings of a `[stage.NAME]` table in a rule."""
    for label, items in ("run", run), ("inputs", inputs), ("outputs", outputs), ("tools", tools or ()):
        if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
            raise BuildError(f"{name}: {label} must be a list of strings, not {items!r}.")
    if not run or not run[0]:
        raise BuildError(f"{name}: run must name a program.")
    if not outputs and pool != "verdict":
        raise BuildError(f"{name} has no outputs. If only its success matters, make it a verdict.")
    for path in (*inputs, *outputs):
        if not path or not is_inside(path):
            raise BuildError(f"{name}: {path!r} must be relative, with no '..'. Outside files go in tools.")
    if "." in map(os.path.normpath, outputs):
        raise BuildError(f"{name}: an output is a file or folder inside the working folder, not all of it.")
    args = {
        "inputs": Files(".", inputs, optional=[globs.quoted(run[0])] if _is_local(run[0]) else []),
        "needs": Merged(needs),
        "tools": [Tool(tool) for tool in tools or ()],
        "program": None if _is_local(run[0]) else Tool(run[0]),
    }
    settings = dict(env) if isinstance(env, Mapping) else {}
    return Stage(
        name,
        Command(tuple(run), tuple(map(os.path.normpath, outputs)), settings),
        args,
        pool=pool,
        env=() if isinstance(env, Mapping) else tuple(env),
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
    )


def _is_local(program: str) -> bool:
    """Whether it is found in the working folder: a project's script, or what a needed stage made."""
    return "/" in program and is_inside(program)
