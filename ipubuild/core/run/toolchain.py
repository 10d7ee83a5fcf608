"""Puts a command's tools on its PATH, and shows cargo and rustup what they need of the user's home."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

from ipubuild.core.key.resolver import Toolbox
from ipubuild.core.key.tools import CARGO_HOME, RUSTUP_HOME, folder_of_programs
from ipubuild.core.run.environment import SYSTEM_PATH
from ipubuild.core.run.protocol import Room

# As shells, make, env and Python say it.
_NOT_FOUND = re.compile(r"([\w.+-]+)\W?: (?:(?:command )?not found|No such file)|directory: '([\w.+-]+)'")
_CARGO_SETTINGS = ("config", "config.toml")  # They may name a mirror, whose crates lie in another folder.
_CARGO_FOLDERS = ("git", "registry")


def search_path(toolbox: Toolbox, room: Room) -> list[Path]:
    """A tool that is one file gets a launcher, so that the programs beside it do not come with it."""
    folders = []
    for tool in toolbox.paths.values():
        if tool.is_dir():
            folders.append(folder_of_programs(tool))
        elif os.access(tool, os.X_OK) and not (launcher := room.launchers / tool.name).exists():
            room.launchers.mkdir(exist_ok=True)
            launcher.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.quote(str(tool))} "$@"\n'))
            launcher.chmod(0o755)
            folders.append(room.inside().launchers)
    return folders


def homes_of_rust(toolbox: Toolbox, room: Room) -> dict[str, str]:
    """Returns their variables. Cargo writes in its home, so it gets a new one, without the credentials."""
    variables, shared = dict[str, str](), [*_CARGO_FOLDERS]
    if rustup := toolbox.anchors.get(RUSTUP_HOME):
        variables |= {"RUSTUP_HOME": str(rustup), "RUSTUP_AUTO_INSTALL": "0"}
        shared.append("bin")
    if cargo := toolbox.anchors.get(CARGO_HOME):
        (own := room.temporary / ".cargo").mkdir()
        for name in *_CARGO_SETTINGS, *(name for name in shared if (cargo / name).exists()):
            (own / name).symlink_to(cargo / name)
        variables["CARGO_HOME"] = str(room.inside().temporary / own.name)
    return variables


def advice(toolbox: Toolbox, room: Room, environ: Mapping[str, str]) -> str:
    """For a command that failed, says what to add if it lacked a program of the user's, or rustup's files."""
    output = room.output()
    for name in dict.fromkeys(filter(None, chain.from_iterable(_NOT_FOUND.findall(output)))):
        if shutil.which(name, path=environ.get("PATH")) and not shutil.which(name, path=SYSTEM_PATH):
            return f' Your PATH has {name}, but a stage has its own. Add: tools = ["{name}"]'
    if "rustup default" in output and RUSTUP_HOME not in toolbox.anchors:
        return (
            ' rustup found no toolchain. A traced stage gets yours with: tools = ["cargo"]. '
            'With trace = false, add: tools = { rust = "FOLDER" }, as `rustc --print sysroot` prints it.'
        )
    return ""
