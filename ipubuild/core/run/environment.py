"""The environment variables that stages start with.

A rebuild may show its stages another home folder, clock and processor count. The build itself must still see
the real ones, to find `~/sdk` and to date the store's entries.
"""

import json
import os
import site
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ipubuild.core.declare.stage import Stage

VARIABLE = "IPUBUILD_VARIATION"
WITH_NUMPY = "IPUBUILD_WITH_NUMPY"  # It tells a fork server to import numpy.
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
FIXED = ("PATH", "PWD", "TMPDIR", "TZ")  # A function that asks for one of these does not get the build's.
# Or make would take what a failed recipe has left in a scratch folder for its finished target.
WITH_SCRATCH = {"GNUMAKEFLAGS": "--eval=.DELETE_ON_ERROR:"}
UMASK = 0o022
_TO_START_PYTHON = ("LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE", "PYTHONHOME")


def fixed(program: Path | None, temporary: Path, tools: Sequence[Path] = ()) -> dict[str, str]:
    path = ":".join([*map(str, dict.fromkeys([*tools, *([program.parent] if program else [])])), SYSTEM_PATH])
    return {"PATH": path, "HOME": str(temporary), "TMPDIR": str(temporary), "TZ": "UTC"}


def declared(stage: Stage, environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in (*stage.env, *stage.secrets) if name in environ}


def of_function(stage: Stage, environ: Mapping[str, str], temporary: Path) -> dict[str, str]:
    """An untraced function has promised that no variable matters, so it gets them all."""
    if not stage.trace:
        return dict(environ)
    names = [*_TO_START_PYTHON, *([VARIABLE, "PYTHONHASHSEED"] if VARIABLE in environ else [])]
    own = {name: environ[name] for name in names if name in environ}
    own |= {"PYTHONUSERBASE": site.getuserbase()} if site.getusersitepackages() in sys.path else {}
    return fixed(Path(sys.executable), temporary) | own | declared(stage, environ)


def variation(environ: Mapping[str, str]) -> dict[str, Any]:
    """Its `environment` is for all stages, and its `commands` for those alone."""
    return {"environment": {}, "commands": {}, **json.loads(environ.get(VARIABLE, "{}"))}


def vary_environment() -> None:
    """In the process that Python stages are forked from."""
    if "seconds_ahead" in (settings := variation(os.environ)):
        import time_machine

        time_machine.travel(time.time() + settings["seconds_ahead"]).start()
        os.cpu_count = lambda: settings["cpu_count"]
