"""`search:T` and `calibrate:T` write what stages read. The tasks named after them must see that."""

import json

import pytest
from projects import shell

SLOW = json.dumps({"plans": {"block.up": {"grid": [1, 1, 1]}}})
PACKAGE = "build/mlp/mlp.ipupkg"


@pytest.fixture
def slow(project):
    """A search of one step improves its `mlp`."""
    project.write({"rules/mlp.recipe.json": SLOW})
    return project


def held(project, file=PACKAGE):
    return (project.root / file).read_bytes()


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_lock_after_a_search_is_of_the_searched_package(slow, jobs):
    slow.doit("-n", jobs, "build:mlp", "search:mlp", "lock:mlp", "steps=1")
    slow.doit("check:mlp")


def test_what_comes_before_a_search_is_left_as_it_was(slow):
    slow.doit("build:mlp", "lock:mlp")
    package, lock = held(slow), slow.read("rules/mlp.lock")
    printed = slow.doit(
        "build:mlp", "lock:mlp", "search:mlp", "compare:mlp", "base=build/mlp", "steps=1", status=1
    )
    assert "Not byte-identical" in printed and "revoked" not in printed
    assert (held(slow), slow.read("rules/mlp.lock")) == (package, lock)


@pytest.mark.parametrize(
    "before, after, verdicts",
    [("build", "build", 0), ("validate", "build", 1), ("build", "validate", 1), ("validate", "validate", 2)],
)
def test_a_task_that_both_sides_need_is_done_twice(slow, before, after, verdicts):
    printed = slow.doit(f"{before}:mlp", "search:mlp", f"{after}:mlp", "steps=1")
    assert printed.count("mlp/validate: passed") == verdicts
    assert "build/mlp/ is up to date" in slow.doit(f"{after}:mlp") and not slow.ran()


def test_a_target_that_reads_the_delivery_follows_it(slow):
    rule = shell("copy", f"cp {PACKAGE} copy", inputs=[PACKAGE], outputs=["copy"])
    slow.write({"rules/u.toml": rule})
    slow.doit("build:u", "search:mlp", "build:u", "steps=1")
    slow.doit("build:mlp")
    assert held(slow, "build/u/copy") == held(slow)


def test_a_lock_after_a_calibration_is_of_the_calibrated_package(project):
    saved = json.loads(project.read("rules/vit.scales.json"))
    saved["scales"] = {site: scale + 1 for site, scale in saved["scales"].items()}
    project.write({"rules/vit.scales.json": json.dumps(saved)})
    project.doit("build:vit", "calibrate:vit", "lock:vit")
    project.doit("check:vit")
