"""Lets a rebuild show its stages another home folder, clock and processor count.

The build itself must still see the real ones, to find `~/sdk` and to date the store's entries.
"""

import json
import os
import time
from collections.abc import Mapping
from typing import Any

VARIABLE = "IPUBUILD_VARIATION"


def for_stages(environ: Mapping[str, str]) -> dict[str, str]:
    return {**environ, **_settings(environ).get("environment", {})}


def for_commands(environ: Mapping[str, str]) -> dict[str, str]:
    return dict(_settings(environ).get("commands", {}))


def vary_environment() -> None:
    """In the process that Python stages are forked from."""
    if settings := _settings(os.environ):
        import time_machine

        time_machine.travel(time.time() + settings["seconds_ahead"]).start()
        os.cpu_count = lambda: settings["cpu_count"]


def _settings(environ: Mapping[str, str]) -> dict[str, Any]:
    return dict(json.loads(environ.get(VARIABLE, "{}")))
