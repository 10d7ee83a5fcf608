"""Lets a rebuild show its stages another home folder, clock and processor count.

The build itself must still see the real ones, to find `~/sdk` and to date the store's entries.
"""

import json
import os
import time
from collections.abc import Mapping
from typing import Any

VARIABLE = "IPUBUILD_VARIATION"


def variation(environ: Mapping[str, str]) -> dict[str, Any]:
    """Its `environment` is for all stages, and its `commands` for those alone."""
    return {"environment": {}, "commands": {}, **json.loads(environ.get(VARIABLE, "{}"))}


def vary_environment() -> None:
    """In the process that Python stages are forked from."""
    if "seconds_ahead" in (settings := variation(os.environ)):
        import time_machine

        time_machine.travel(time.time() + settings["seconds_ahead"]).start()
        os.cpu_count = lambda: settings["cpu_count"]
