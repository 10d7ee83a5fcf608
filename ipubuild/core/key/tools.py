"""Finds a command's tools and its program.

A traced command is keyed on what it reads in a named tool's folder, and not on all of it. Those facts start
at the tool's *anchor*, so they hold wherever it is installed.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.declare import placeholders
from ipubuild.core.declare.inputs import Tool
from ipubuild.core.declare.stage import Stage
from ipubuild.core.key.labels import shown
from ipubuild.core.key.resolver import Resolver
from ipubuild.core.tables import Table, read_toml

CARGO_HOME, RUSTUP_HOME = "{CARGO_HOME}", "{RUSTUP_HOME}"  # Anchors that no rule need declare.
RUSTUP_SETTINGS = "settings.toml"


def declared(stage: Stage) -> dict[str, Tool]:
    """By the names that they have in facts."""
    if isinstance(tools := stage.args["tools"], Mapping):
        return {f"tools.{name}": tool for name, tool in tools.items()}
    return {f"tools[{at}]": tool for at, tool in enumerate(tools)}


def add(stage: Stage, resolver: Resolver) -> None:
    job, workspace, toolbox = resolver.job, resolver.workspace, resolver.job.toolbox
    for label, tool in declared(stage).items():
        path, name = workspace.locate(str(tool.name)), label.partition(".")[2]
        if name and observed.is_dir(path):
            path = workspace.real(path)
        if name and stage.trace and observed.is_dir(path):
            toolbox.anchors[f"{{{label}}}"] = path
            job.manifest[f"folder {label}"] = "as far as it is read"
        else:
            resolver.add_tool(str(tool.name), label)
        toolbox.paths[label] = path
    if program := stage.args["program"]:
        name = placeholders.filled(program.name, toolbox.named)
        toolbox.program = resolver.add_tool(_among(name, list(toolbox.paths.values())) or name, "program")
    if stage.trace:
        _add_homes_of_rust(resolver)


def folder_of_programs(tool: Path) -> Path:
    return tool / "bin" if observed.is_dir(tool / "bin") else tool


def _among(program: str, tools: list[Path]) -> str | None:
    for tool in () if "/" in program else tools:
        if tool.name == program and observed.is_file(tool):
            return str(tool)
        if found := observed.which(program, folder_of_programs(tool)):
            return found
    return None


def _add_homes_of_rust(resolver: Resolver) -> None:
    """Cargo has its registry in the user's home, and rustup its toolchains. A stage has another HOME."""
    toolbox, workspace = resolver.job.toolbox, resolver.workspace
    tools = [*toolbox.paths.values(), *filter(None, [toolbox.program])]
    for anchor, program in (CARGO_HOME, "cargo"), (RUSTUP_HOME, "rustup"):
        if any(program in _behind(tool) for tool in tools):
            home = workspace.environ.get(anchor.strip("{}")) or os.path.expanduser(f"~/.{program}")  # noqa: PTH111
            toolbox.anchors[anchor] = workspace.real(workspace.root / home)
    if rustup := toolbox.anchors.get(RUSTUP_HOME):
        resolver.job.manifest["rustup"] = shown(_rustup_choice(rustup / RUSTUP_SETTINGS, workspace.places))


def _rustup_choice(file: Path, places: Path) -> list[object]:
    """Returns the settings that choose a stage's toolchain. The rest is about the user's other projects."""
    settings = Table(read_toml(file) if observed.exists(file) else {}, str(file))
    overrides = settings.table("overrides").each(str)
    return [
        *(settings.get(name, str, "") for name in ("default_toolchain", "default_host_triple")),
        *(toolchain for folder, toolchain in overrides.items() if places.is_relative_to(folder)),
    ]


@cache
def _behind(tool: Path) -> set[str]:
    """Returns which of cargo and rustup a tool starts. Each of rustup's proxies is a link to it."""
    program = folder_of_programs(tool) / "cargo" if observed.is_dir(tool) else tool
    with suppress(OSError):
        if os.path.samestat(
            observed.stat(program), observed.stat(observed.resolved(program).with_name("rustup"))
        ):
            return {"cargo", "rustup"}
    return {program.name} if observed.exists(program) else set()
