"""Limits are read from a made-up /proc/self and made-up cgroups, on a machine with 16 cores and 64 GiB."""

import os

import pytest

from ipubuild.core import host
from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.checks.rebuild import variation
from ipubuild.ipu.sim import memory

GIB = 1 << 30


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    allowed = [set(range(16))]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed[-1], raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: allowed.append(set(cores)), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": GIB}.get)
    monkeypatch.setattr(host, "_PROC", tmp_path)

    def make(files, path="/a/b", root="/"):
        """Both versions are mounted, as on a hybrid system. The files say which one has the limits."""
        (tmp_path / "cgroup").write_text(
            f"3:cpuset:/other\n2:memory:{path}\n1:cpu,cpuacct:{path}\n0::{path}\n"
        )
        top = f"{tmp_path}/c groups".replace(" ", r"\040")
        (tmp_path / "mountinfo").write_text(
            f"1 0 8:1 / {top} rw - tmpfs tmpfs rw\n"
            f"2 1 0:2 {root} {top}/v2 rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
            f"3 1 0:3 {root} {top}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
            f"4 1 0:4 {root} {top}/memory rw shared:5 master:1 - cgroup cgroup rw,memory\n"
            f"5 1 0:5 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset\n"
        )
        for name, text in files.items():
            (tmp_path / "c groups" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "c groups" / name).write_text(f"{text}\n")

    return make


def quota(group, microseconds):
    return {f"{group}/cpu.cfs_quota_us": microseconds, f"{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    "files, cores",
    [
        ({"v2/a/b/cpu.max": "max 100000"}, 16),
        ({"v2/a/b/cpu.max": "100000 50000"}, 2),
        ({"v2/a/b/cpu.max": "210000 100000"}, 3),
        ({"v2/a/b/cpu.max": "1000 100000"}, 1),
        ({"v2/a/b/cpu.max": "9900000 100000"}, 16),
        ({"v2/a/b/cpu.max": "8 1", "v2/a/cpu.max": "3 1", "v2/cpu.max": "5 1", "v2/a/c/cpu.max": "1 1"}, 3),
        ({"v2/a/b/cpu.max": "1 0", "v2/a/cpu.max/unreadable": "", "v2/cpu.max": "5 1"}, 5),
        ({"cpu.max": "1 1", "v2/a/b/cpu.max": ""}, 16),
        (quota("cpu/a/b", -1), 16),
        (quota("cpu/a/b", -1) | quota("cpu/a", 150_000), 2),
        (quota("cpuset/a/b", 1) | quota("cpu/other", 1), 16),
        ({"cpu/a/b/cpu.cfs_quota_us": 1}, 16),
    ],
)
def test_the_tightest_quota_counts_and_is_rounded_up(cgroups, files, cores):
    cgroups(files)
    assert host.cores() == cores


@pytest.mark.parametrize(
    "files, gib",
    [
        ({"v2/a/b/memory.max": "max"}, 64),
        ({"v2/a/b/memory.max": 8 * GIB, "v2/a/memory.max": 2 * GIB, "v2/memory.max": "max"}, 2),
        ({"memory/a/b/memory.limit_in_bytes": 2**63 - 4096}, 64),
        ({"memory/a/b/memory.limit_in_bytes": 3 * GIB, "memory/memory.limit_in_bytes": 4 * GIB}, 3),
        ({"memory/a/b/memory.stat": f"rss 1\nhierarchical_memory_limit {5 * GIB}\ntotal_rss 1"}, 5),
    ],
)
def test_the_tightest_memory_limit_counts(cgroups, files, gib):
    cgroups(files)
    assert host.memory() == gib * GIB


@pytest.mark.parametrize(
    "path, root, cores",
    [
        ("/", "/", 4),
        ("/docker/id", "/docker/id", 4),
        ("/docker/id/inner", "/docker/id", 2),
        ("/docker/id", "/", 4),
        ("/inner", "/docker/id", 4),
        ("/../outside", "/", 4),
    ],
)
def test_a_container_finds_its_own_cgroup(cgroups, path, root, cores):
    cgroups(quota("cpu", 400_000) | quota("cpu/inner", 200_000) | quota("outside", 1), path, root)
    assert host.cores() == cores


def test_a_system_without_cgroups_has_no_limit(cgroups):
    assert (host.cores(), host.memory()) == (16, 64 * GIB)


def test_a_device_is_fitted_to_the_memory_of_its_cgroup(cgroups):
    cgroups({"v2/memory.max": GIB})
    assert [memory.threads_that_fit(8, mib << 20) for mib in (20, 870, 896)] == [8, 2, 1]
    with pytest.raises(BuildError, match=r"needs 1,068 MiB of memory .* may use 1,024 MiB"):
        memory.threads_that_fit(8, 940 << 20)


@pytest.mark.parametrize("limit, before, during", [("max", 16, 15), (4, 4, 3), (1, 1, 1)])
def test_a_rebuild_has_one_core_fewer_and_says_so(cgroups, tmp_path, limit, before, during):
    cgroups({"v2/cpu.max": f"{limit} 1"})
    assert variation.changed(tmp_path, 2, {}, 1).described["cores"] == str(during)
    with variation.a_core_short():
        assert host.cores() == during
    assert host.cores() == before
