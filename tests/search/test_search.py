"""`search:T` as its users run it."""

import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from clusters import cluster, read_until, running

import ipubuild
from ipubuild.ipu.package.costs import modelled_cycles
from ipubuild.ipu.package.read import read

STATE, RECIPE, PACKAGE = "build/t.search.json", "rules/t.recipe.json", "build/t/t.ipupkg"
LONG = 'graph = "long:graph"\nseed = 0\nprecision = "fp16"\ntiles = 4\n'
LONG_GRAPH = """
    from ipubuild.graph import GraphBuilder

    def graph():
        b = GraphBuilder()
        x = b.gemm("product", b.input("x", (16, 64)), b.parameter("weight", (64, 64)))
        for index in range(24):
            x = b.reshape(f"view{index}", x, (16, 64))
        return b.finish(x)
"""
POOR_GRID = {"plans": {"product": {"grid": [1, 1, 1]}}}


def outcome(project):
    return [(project.root / name).read_bytes() for name in (STATE, RECIPE, PACKAGE)]


def state(project, name=STATE):
    return json.loads(project.read(name))


def test_the_result_is_the_same_however_the_search_runs(copy, tmp_path):
    whole = copy("whole")
    before = whole.read(RECIPE)
    whole.doit("-n", "2", "search:t", "steps=2", "build:t")
    found = state(whole)
    assert (found["version"], found["attempts"]) == (4, 2)
    assert not found.keys() & {"mapping", "mapping_checked"}
    assert (
        found["history"][0]["cycles"]
        > found["history"][-1]["cycles"]
        == modelled_cycles(read(whole.root / PACKAGE).program)
    )
    assert whole.read("rules/t.recipe.1.json") == before
    assert not whole.ran() & {"plan", "expand", "place", "schedule"}  # The build reuses the winner's.
    assert not [name for name in whole.rows if "/weights" in name]

    killed = copy("killed")
    with running(killed.root, "doit", "-n", "1", "search:t", "steps=2") as search:
        read_until(search, "round2/propose")
    assert state(killed)["attempts"] == 1
    killed.doit("-n", "1", "search:t", "steps=2", "build:t")
    assert outcome(killed) == outcome(whole)

    spread, remote = copy("spread"), {"IPUBUILD_REMOTE": str(tmp_path / "remote")}
    (tmp_path / "remote").mkdir()
    with cluster(tmp_path, remote, remote) as (address, workers):
        arguments = ["doit", "search:t", "steps=2", f"scheduler={address}", "build:t"]
        with running(spread.root, *arguments) as search:
            while not list(tmp_path.glob("worker*/cache/store")):
                assert search.poll() is None, search.stdout.read()
                time.sleep(0.01)
            busy = next(tmp_path.glob("worker*/cache/store")).parents[1].name
            os.killpg(workers[int(busy[-1])].pid, signal.SIGKILL)
            printed = search.communicate(timeout=240)[0]
            assert search.returncode == 0, printed
    assert outcome(spread) == outcome(whole)
    assert not [
        name for name in json.loads(spread.read("build/last-run.json"))["stages"] if "/try" in name["name"]
    ]
    assert list((tmp_path / "remote").iterdir())  # The workers' kernels.

    (whole.root / STATE).unlink()
    whole.write({RECIPE: before})
    whole.doit("-n", "2", "search:t", "steps=2")
    assert not whole.ran()  # A candidate seen before costs nothing.


def test_with_min_cosine_only_a_validated_recipe_is_kept(copy):
    project = copy()
    before = project.read(RECIPE)
    assert "No recipe reaches min_cosine=1.0" in project.doit("search:t", "min_cosine=1", status=1)
    assert project.read(RECIPE) == before
    assert not (project.root / STATE).exists()

    printed = project.doit("search:t", "min_cosine=0.9999", "steps=1", "validate:t")
    assert "validate" not in project.ran()  # The search has judged that very package.
    assert float(re.findall(r"lowest cosine ([\d.]+) on", printed)[-1]) >= 0.9999
    saved = json.loads(project.read(RECIPE))
    assert saved == state(project)["recipe"]
    assert [plan["precision"] for plan in saved["plans"].values()] == ["fp16", "fp16"]

    project.write({"rules/t.toml": project.read("rules/t.toml") + "validate.max_error = 0"})
    assert "fails the rule's own limits" in project.doit("search:t", "min_cosine=0.5", status=1)
    assert json.loads(project.read(RECIPE)) == saved


@pytest.fixture
def other_code(tmp_path):
    """The environment of a worker whose compiler differs."""
    other = shutil.copytree(Path(ipubuild.__file__).parent, tmp_path / "other/ipubuild")
    timing = other / "ipu/compiler/backend/timing.py"
    timing.write_text(timing.read_text().replace("_LOOKAHEAD = ", "_LOOKAHEAD = 1 + "))
    return {"PYTHONPATH": str(other.parent)}


def test_a_worker_with_other_code_is_refused(copy, other_code, tmp_path):
    project = copy()
    with cluster(tmp_path, other_code) as (address, _):
        printed = project.doit("search:t", f"scheduler={address}", status=1)
    assert "Refused the worker" in printed
    assert "timing.py" in printed
    assert state(project)["attempts"] == 0


def test_another_worker_takes_a_refused_trial_and_its_warnings_arrive(copy, other_code, tmp_path):
    project = copy()
    (remote := tmp_path / "not-a-folder").touch()
    with cluster(tmp_path, other_code, {"IPUBUILD_REMOTE": str(remote)}) as (address, _):
        printed = project.doit("search:t", "steps=2", f"scheduler={address}")
    assert "warning: Refused the worker" in printed
    assert re.search("warning: on tcp://.*not-a-folder", printed)
    assert state(project)["attempts"] == 2


def test_variants_leave_the_rules_alone(copy):
    project = copy()
    rules = {path.name: path.read_bytes() for path in (project.root / "rules").iterdir()}
    plain = (project.root / PACKAGE).read_bytes()
    project.write({"map.json": "\ufeff" + json.dumps([*range(1, 16), 0])})
    assert "passed" in project.doit("build:t", "validate:t", "mapping=map.json")
    assert (project.root / PACKAGE).read_bytes() != plain
    project.doit("search:t", "steps=1", "mapping=map.json", "state=my state.json", "build:t")
    assert not [name for name in project.rows if name.endswith("remap")]
    assert (
        modelled_cycles(read(project.root / PACKAGE).program)
        == state(project, "my state.json")["history"][-1]["cycles"]
    )
    assert "another graph or config" in project.doit("build:t", "state=my state.json", status=1)
    assert {path.name: path.read_bytes() for path in (project.root / "rules").iterdir()} == rules


def test_a_recipe_edited_since_is_where_the_search_starts_again(copy):
    project = copy()
    project.doit("search:t", "steps=0")
    earlier = project.read(STATE)
    project.write({RECIPE: '{"packing_rows": 0}'})
    assert "starts again" in project.doit("search:t", "steps=0")
    assert state(project)["recipe"] == {"version": 1, "packing_rows": 0}
    assert project.read("build/t.search.1.json") == earlier


def test_a_recipe_that_now_has_another_normal_form_was_not_edited(copy):
    project = copy()
    project.doit("search:t", "steps=1")
    older = state(project)["recipe"] | {"parallel_reductions": 1}  # As if that had not been the default.
    project.write({RECIPE: json.dumps(older)})
    project.write({STATE: json.dumps(state(project) | {"recipe": older, "visited": [older]})})
    assert "starts again" not in project.doit("search:t", "steps=1")
    assert state(project)["attempts"] == 1


@pytest.mark.parametrize(
    ("variable", "complaint"),
    [
        ("steps=-1", "whole number"),
        ("min_cosine=high", "above 0 and at most 1"),
        ("mapping=rules/t.scales.json", "each tile from 0 to 15 once"),
        ("mapping=nowhere", "nowhere cannot be read"),
        ("state=rules/t.toml", "rules/t.toml is not valid JSON"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(copy, variable, complaint):
    project = copy()
    assert complaint in project.doit("search:t", variable, status=1)
    assert not list(project.root.glob("build/*.search*"))


def test_sites_lists_what_a_recipe_can_name_even_beside_a_stale_entry(copy):
    project = copy()
    project.write({RECIPE: '{"plans": {"gone": {"grid": [1]}, "block.up": {"grid": [16, 1, 1]}}}'})
    printed = project.doit("sites:t")
    assert '* plans["block.up"]["grid"] = [16, 1, 1]' in printed
    assert 'cast_storage["sites"]["block.down:left/cast"] = "Separate"' in printed


def test_diagnose_passes_a_sound_build_and_names_a_bad_scale(copy):
    project = copy()
    assert "All 6 results agree" in project.doit("diagnose:t")
    project.write({"rules/t.scales.json": '{"version": 1, "scales": {"block.up": -4, "block.down": -14}}'})
    assert "block.down is the first operator to go wrong in iteration 0" in project.doit(
        "diagnose:t", status=1
    )


def test_a_new_process_computes_only_the_geometry_of_a_changed_plan(copy):
    project = copy()
    project.write({RECIPE: project.read(RECIPE).replace("[1, 1, 7]", "[2, 1, 7]")})
    project.build()
    hits, misses = map(int, re.findall(r"(\d+) (?:hits|misses)", project.rows["expand"]["note"]))
    assert hits > 0
    assert 0 < misses < 6


def test_a_lost_scheduler_is_a_clear_error(copy, tmp_path):
    project = copy()
    with (
        cluster(tmp_path) as (address, [scheduler]),
        running(project.root, "doit", "search:t", f"scheduler={address}") as search,
    ):
        read_until(search, "Attempt 0")  # It has connected, and has no call open that must first time out.
        scheduler.kill()
        printed = search.communicate(timeout=120)[0]
    assert search.returncode == 1
    assert f"The scheduler at {address} was lost" in printed
    assert "Traceback" not in printed
    assert "write it like tcp://" in project.doit("search:t", "scheduler=bogus://127.0.0.1", status=1)


def test_sites_and_search_say_the_same_when_two_processes_share_the_work(copy):
    project = copy()
    said = {}
    for jobs in "2", "1":
        project.write({"rules/t.toml": LONG, "long.py": LONG_GRAPH, RECIPE: json.dumps(POOR_GRID)})
        alternatives = re.findall(r"(?m)^ +or .*", project.doit("-n", jobs, "sites:t"))
        assert ("alternatives1" in project.ran()) == (jobs == "2")
        project.doit("-n", jobs, "search:t", "steps=1")
        assert ("round1/sift1" in project.ran()) == (jobs == "2")
        said[jobs] = alternatives, state(project)
        (project.root / STATE).unlink()
    assert said["1"] == said["2"]
    assert said["1"][0]
    assert said["1"][1]["hopeless"]
