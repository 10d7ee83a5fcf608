"""`cache:gc`."""

import json
import os
import time

import pytest
from projects import shell

# From the least recently used. Each has 100 kB that cannot be compressed.
POOLS = {"a": "weights", "b": "program", "c": "weights", "d": "kernel"}


def entries(folder):
    """Each stage's record, by the stage's short name."""
    files = folder.store.glob("records/*/*")
    return {
        json.loads(file.read_text().partition("\n")[2])["name"].removeprefix("t/"): file for file in files
    }


def kept(folder):
    return "".join(sorted(name for name in entries(folder) if "/" not in name))


@pytest.fixture
def full(folder):
    rule = "".join(
        shell(name, f"head -c 100000 /dev/urandom >{name}", outputs=[name], pool=pool)
        for name, pool in POOLS.items()
    )
    folder.write({"rules/t.toml": '[variables]\nsize = ""\n' + rule + shell("v", "true", pool="verdict")})
    folder.doit("build:t")
    for name, file in entries(folder).items():
        os.utime(file, (used := time.time() - 600 * (5 - "vabcd".index(name[-1])), used))
    return folder


@pytest.mark.parametrize(
    "words, left",
    [
        ("pool=weights", "abcdv"),
        ("pool=weights size=0", "bdv"),
        ("pool=weights,kernel size=0", "bv"),
        ("pool=weights,program size=250kB", "bcdv"),
        ("size=250kB", "cdv"),
        ("size=2GB", "abcdv"),
        ("size=0", "v"),
        ("pool=verdict size=0", "abcd"),
    ],
)
def test_the_pools_shrink_to_the_size_together(full, words, left):
    full.doit("cache:gc", *words.split())
    assert kept(full) == left
    assert len(full.blobs()) == len(left.strip("v"))


def test_what_could_never_fit_pushes_nothing_out(full):
    full.write({"rules/u.toml": shell("s", "head -c 900000 /dev/urandom >o", outputs=["o"], pool="package")})
    full.doit("build:u")
    full.doit("cache:gc", "size=500kB")
    assert kept(full) == "abcdv" and len(full.blobs()) == 4


def test_scratch_folders_go_and_results_stay(folder):
    folder.write({"rules/t.toml": shell("s", "echo x >state/x; touch o", outputs=["o"], scratch="state")})
    folder.doit("build:t")
    assert list(folder.store.glob("scratch/*"))
    folder.doit("cache:gc", "pool=scratch", "size=0")
    assert not list(folder.store.glob("scratch/*")) and kept(folder) == "s"


def test_other_pools_wait_for_their_own_collection(full):
    full.write({"cache/policy.toml": '[pool]\nprogram.size = "1 B"\nweights.size = "1 B"'})
    full.doit("cache:gc", "pool=weights", "size=1GB")
    assert kept(full) == "bdv"
    full.doit("cache:gc")
    assert kept(full) == "dv"


def test_naming_a_pool_does_not_put_off_the_daily_collection(full):
    full.write({"cache/policy.toml": '[pool]\nprogram.age = "1 minute"'})
    (full.store / "usage").unlink()
    full.doit("cache:gc", "pool=weights")
    assert kept(full) == "abcdv"
    full.doit("cache:stats")
    assert kept(full) == "acdv"


def test_a_bad_value_removes_nothing(full):
    full.write({"cache/policy.toml": '[pool]\nprogram.size = "1 B"'})
    for words, complaint in [
        ("pool=kernel,wieghts size=0", "no pool 'wieghts'. Did you mean 'weights'?"),
        ("pool= size=0", "no pool ''"),
        ("size=", 'Write it like "2GB"'),
        ("size=2", 'Write it like "2GB"'),
        ("size=-1GB", 'Write it like "2GB"'),
    ]:
        assert complaint in full.doit("cache:gc", *words.split(), status=1)
    assert kept(full) == "abcdv"


@pytest.mark.parametrize("other", ["build:t", "cache:prune"])
def test_a_size_that_may_be_meant_for_another_task_is_refused(full, other):
    assert f"both cache:gc and {other}" in full.doit("cache:gc", other, "size=0", status=3)
    assert kept(full) == "abcdv"
