"""All that `repro:T` changes about a build, bar its folder. None of it may reach an output."""

import json
import os
import random
import shutil
import site
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

from ipubuild.core.host import cores
from ipubuild.core.run.environment import VARIABLE

DAYS_AHEAD = 398  # Another year, month, day and weekday.
LAUNCHES = 20


class Variation(NamedTuple):
    environment: dict[str, str]
    umask: int
    jobs: int
    described: dict[str, str]


def changed(home: Path, jobs: int, preload: dict[str, str], slowest: float) -> Variation:
    """`home` is an empty folder, `jobs` is this build's `-n`, and `preload` is from `faketime`.

    `slowest` is the time in seconds that the longest stage took.
    """
    seed, zone, locale = str(random.randrange(1, 2**32)), _zone(), _locale()
    ahead = DAYS_AHEAD * 86400 + random.randrange(3600, 7200)
    left = _cores_left()
    umask = 0o022 if _umask(home) == 0o077 else 0o077
    jobs = jobs - 1 or 2
    # Checkpoints and installed libraries are inputs, so they stay where they are.
    cache = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "~/.cache")))  # noqa: PTH111
    kept = {"HF_HOME": str(cache / "huggingface"), "PYTHONUSERBASE": site.getuserbase()}
    folders = {f"XDG_{kind}_HOME": str(home / kind.lower()) for kind in ("CACHE", "CONFIG", "DATA", "STATE")}
    clock = preload and preload | {"FAKETIME": f"+{ahead}", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    stages = {
        "environment": {name: os.environ.get(name, kept[name]) for name in kept}
        | folders
        | {"HOME": str(home)},
        "commands": clock,
        "patience": 30 + 5 * slowest,
        "seconds_ahead": ahead,
        "cpu_count": left if left != os.cpu_count() else left + 1,
    }
    environment = {"PYTHONHASHSEED": seed, "TZ": zone, "LANG": locale, "LC_ALL": locale}
    described = {
        "hash seed": seed,
        "workers": str(jobs),
        "cores": str(left),
        "locale": locale,
        "time zone": zone,
        "umask": f"{umask:03o}",
        "home folder": "empty",
        "clock": f"{DAYS_AHEAD} days ahead{'' if clock else ' in Python stages'}",
    }
    return Variation(environment | {VARIABLE: json.dumps(stages)}, umask, jobs, described)


@contextmanager
def a_core_short() -> Iterator[None]:
    """For this thread, and so for the processes that it starts."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, random.sample(sorted(allowed), _cores_left()))
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _cores_left() -> int:
    """One fewer than this build may use, which under a quota is not all that it may run on."""
    return max(1, cores() - 1) if hasattr(os, "sched_setaffinity") else cores()


def _zone() -> str:
    """These are 26 hours apart, so one of them has another date than ours."""
    is_same_day = time.gmtime(time.time() + 14 * 3600)[:3] == time.localtime()[:3]
    return "<-12>+12" if is_same_day else "<+14>-14"


def _locale() -> str:
    def plain(name: str) -> str:
        return name.lower().replace("-", "")

    current = plain(os.environ.get("LC_ALL") or os.environ.get("LC_CTYPE") or os.environ.get("LANG") or "C")
    listed = subprocess.getoutput("locale -a").split()
    national = [name for name in listed if "_" in name and plain(name).endswith(".utf8")]
    national.sort(key=lambda name: name.startswith("en"))
    return next(name for name in (*national, "C.UTF-8", "C") if plain(name) != current)


def _umask(folder: Path) -> int:
    """os.umask could only tell by changing it, for every thread."""
    (probe := folder / "probe").mkdir()
    mode = probe.stat().st_mode
    probe.rmdir()
    return ~mode & 0o777


@contextmanager
def faketime() -> Iterator[dict[str, str]]:
    """The variables that load libfaketime, if it is installed. Only it can move an outside program's clock.

    Its launcher waits meanwhile, and owns some shared memory. Otherwise each command would leave its own
    behind, named by process id. A launcher that meets such a leftover fails, and the next has another id.
    """
    names = ["LD_PRELOAD", "FAKETIME_SHARED"]
    script = "".join(f'echo "${name}"; ' for name in names) + "cat"
    launcher = ["faketime", "-m", "-f", "+0", "sh", "-c", script]
    for _ in range(LAUNCHES if shutil.which("faketime") else 0):
        with subprocess.Popen(launcher, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True) as process:
            assert process.stdout
            if all(values := [process.stdout.readline().strip() for _ in names]):
                yield dict(zip(names, values, strict=True))
                return
    yield {}
