"""What this process may use of the machine, within the limits of its cgroups. Internal."""

import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc/self")


def cores() -> int:
    """A quota of CPU time counts as the cores that it can keep busy, rounded up."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        text = _read(group / "cpu.max") or " ".join(
            _read(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        )
        with suppress(ValueError, ZeroDivisionError):  # No limit is "max" in version 2, and -1 in version 1.
            quota, period = map(int, text.split())
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def memory() -> int:
    """In bytes, whether in use or free."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory"):
        limits = [_read(group / name) for name in ("memory.max", "memory.limit_in_bytes")]
        # Version 1 also tells of the ancestors that a container cannot see.
        limits += re.findall(r"hierarchical_memory_limit (\d+)", _read(group / "memory.stat"))
        sizes += [int(limit) for limit in limits if limit.isdecimal()]
    return min(sizes)


def spare_address_space() -> int | None:
    """The bytes that `ulimit -v` still lets this process map, or None if there is no limit."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    pages = _read(_PROC / "statm").partition(" ")[0] or 0
    return max(0, limit - int(pages) * resource.getpagesize())


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in version 1 and in version 2."""
    paths = {}
    for controllers, path in re.findall(r"^\d+:(.*?):(.*)", _read(_PROC / "cgroup"), re.MULTILINE):
        if not controllers:
            paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = Path(path)
    for line in _read(_PROC / "mountinfo").splitlines():
        if not (mount := re.fullmatch(r"\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)", line)):
            continue
        root, folder, kind, options = map(_unescaped, mount.groups())
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            # A container may have its own cgroup mounted, and be told a path that only its host can follow.
            is_below = paths[kind].is_relative_to(root) and ".." not in paths[kind].relative_to(root).parts
            inner = paths[kind].relative_to(root) if is_below else Path()
            yield from (folder / group for group in (inner, *inner.parents))


def _unescaped(field: str) -> str:
    """The table of mounts has spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
