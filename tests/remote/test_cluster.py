"""`scheduler=ADDRESS`: shared commands run on Dask's workers, and their files pass through the team cache."""

import itertools
import os
import signal

import pytest
from clusters import cluster, read_until
from projects import chain_output, is_alive, shell, wait_until

OTHER_FILES = """
from ipubuild.core.key.outside import Outside
usual = Outside.state
Outside.state = lambda self, fact: "#other" if fact.endswith("/sdk") else usual(self, fact)
"""
CARD = {"DASK_DISTRIBUTED__WORKER__RESOURCES__CARD": "1"}


def tool(folder, text):
    """The environment of a machine on which `tool` prints this text."""
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/tool").write_text(f"#!/bin/sh\necho {text} >o")
    (folder / "bin/tool").chmod(0o755)
    return {"PATH": f"{folder}/bin:{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """Two workers, each with a `tool` and a secret of its own. The second has the card."""
    top = tmp_path_factory.mktemp("team")
    (top / "remote").mkdir()
    remote = {"IPUBUILD_REMOTE": str(top / "remote")}
    workers = [remote | tool(top / name, name) | {"WHO": name} for name in ("first", "second")]
    with cluster(top, workers[0], workers[1] | CARD, threads=2) as (address, _):
        yield f"scheduler={address}", remote


def on_workers(project):
    return {name for name, row in project.rows.items() if row.get("note", "").startswith("on tcp://")}


def test_shared_commands_run_there_and_the_rest_here(team, clone):
    scheduler, remote = team
    project = clone(text := "large " * 2000)
    rule = project.read("rules/t.toml") + shell(
        "own", "cp out copy", needs=["twice"], outputs=["copy"], shared=False
    )
    rule += shell("env", "echo $X >x; echo warning: $X", env=["X"], outputs=["x"], tools=[], pool="mine")
    project.write({"rules/t.toml": rule, "cache/policy.toml": "salt = 'a'\npool.mine = {}"})
    assert "warning: ${X}" in project.doit("build:t", scheduler, X="passed", **remote)
    assert (project.ran(), on_workers(project)) == (
        {"upper", "twice", "env", "own"},
        {"upper", "twice", "env"},
    )
    assert (project.read("build/t/copy"), project.read("build/t/x")) == (chain_output(text), "passed\n")
    project.doit("build:t", "scheduler=tcp://127.0.0.1:1", X="passed", **remote)
    assert not project.ran()


def test_a_worker_starts_on_an_empty_scratch_folder_and_a_follower_stays_here(team, clone):
    scheduler, remote = team
    project, scratch = clone(), 'scratch = { folder = "c", name = "both" }\n'
    rule = shell("s", "cat a >>c/all; cp c/all o", inputs=["a"], outputs=["o"]) + scratch
    rule += shell("test", "test -s c/all", needs=["s"], pool="verdict") + scratch
    for text in "123":
        project.write({"rules/t.toml": rule, "a": text})
        project.doit("build:t", scheduler, **remote)
        assert (project.read("build/t/o"), on_workers(project)) == (text, {"s"})


def test_the_one_card_runs_each_test_once_and_one_at_a_time(team, clone, tmp_path):
    scheduler, remote = team
    script = f"echo 1 $WHO >>{tmp_path}/log; sleep 0.3; echo -1 $WHO >>{tmp_path}/log; grep good {{file}}"
    rule = shell("s", script, foreach="*.in", pool="verdict", exclusive="card", secrets=["WHO"], tools=[])
    builds = []
    for text in "good 1", "good 2":
        (project := clone()).write({"rules/t.toml": rule, "a.in": text, "b.in": "good for both"})
        builds.append(project.start("validate:t", scheduler, **remote))
    assert [(build.communicate(timeout=120), build.returncode)[1] for build in builds] == [0, 0]
    steps, names = zip(*map(str.split, (tmp_path / "log").read_text().splitlines()), strict=True)
    assert (list(itertools.accumulate(map(int, steps))), set(names)) == ([1, 0] * 3, {"second"})
    project.write({"a.in": "bad"})
    assert "t/s/a.in failed" in project.doit("gate", scheduler, status=1, **remote)
    assert on_workers(project) == {"s/a.in"}


def test_a_test_for_the_card_never_runs_here_unannounced(team, clone):
    scheduler, remote = team
    rule = shell("link", "ln -s /dev/null l", outputs=["l"], shared=False)
    rule += shell("s", "true", needs=["link"], pool="verdict", exclusive="card")
    (project := clone()).write({"rules/t.toml": rule})
    assert "cannot go to the worker that has card" in project.doit("build:t", scheduler, status=1, **remote)
    project.write({"rules/t.toml": rule + "shared = false"})
    assert "t/s runs here, and not on the worker that has card" in project.doit(
        "build:t", scheduler, **remote
    )


def test_a_worker_with_other_tools_is_refused(team, clone, tmp_path):
    scheduler, remote = team
    (project := clone()).write({"rules/t.toml": '[stage.s]\nrun = ["tool"]\noutputs = ["o"]\ntools = []'})
    for name in "first", "second":
        project.doit("build:t", scheduler, **remote, **tool(tmp_path / name, name))
        assert project.read("build/t/o") == f"{name}\n"
    printed = project.doit("build:t", scheduler, status=1, **remote, **tool(tmp_path / "third", "third"))
    assert printed.count("its tools are not this machine's (tool changed: tool (as program))") == 3
    assert "No other worker can run it." in printed


def test_a_traced_result_must_hold_here_too(team, clone, tmp_path):
    scheduler, remote = team
    (tmp_path / "sdk").write_text("1")
    rule = shell("s", f"cat {tmp_path}/sdk in.txt >o", inputs=["in.txt"], outputs=["o"], trace=True)
    (project := clone()).write({"rules/t.toml": rule})
    project.doit("build:t", scheduler, **remote)
    assert (on_workers(project), project.read("build/t/o")) == ({"s"}, "1a")
    (other := clone()).write({"rules/t.toml": rule})
    other.doit("build:t", **remote)
    assert not other.ran()
    # It reads a file that is one thing on the workers and another here.
    rule = shell("s", f"cat {tmp_path}/sdk >o", outputs=["o"], trace=True)
    project.write({"rules/t.toml": rule, "dodo.py": OTHER_FILES + project.read("dodo.py")})
    printed = project.doit("build:t", scheduler, status=1, **remote)
    assert f"its tools are not this machine's (outside changed: {tmp_path}/sdk" in printed


def test_a_failure_comes_back_with_its_output_after_its_retries(team, clone, tmp_path):
    scheduler, remote = team
    script = f"echo busy; echo >>{tmp_path}/tries; exit 75"
    (project := clone()).write({"rules/t.toml": shell("s", script, pool="verdict", tools=[], retries=1)})
    assert "no verdict.\nbusy\nTo look into it" in project.doit("build:t", scheduler, status=1, **remote)
    assert (tmp_path / "tries").read_text() == "\n\n"
    assert "\nbusy" in project.doit("log:t")


def hanging(project, folder):
    """Its first run hangs. What it returns waits for that, and gives the worker's name and a pid."""
    script = f": >o; cd {folder}; if mkdir once; then echo $WHO $$ >x; mv x pid; exec sleep 99; fi"
    project.write({"rules/t.toml": shell("s", script, outputs=["o"], tools=[], secrets=["WHO"])})

    def started():
        wait_until((folder / "pid").exists)
        return (folder / "pid").read_text().split()

    return started


def test_an_interrupted_build_s_command_ends(team, clone, tmp_path):
    scheduler, remote = team
    started = hanging(project := clone(), tmp_path)
    build = project.start("build:t", scheduler, **remote)
    _, pid = started()
    build.send_signal(signal.SIGINT)
    assert "Traceback" not in build.communicate(timeout=60)[0]
    wait_until(lambda: not is_alive(pid))


def test_a_lost_worker_costs_a_retry_and_a_lost_scheduler_is_an_error(shared, clone, tmp_path):
    shared.parent.mkdir()
    started = hanging(project := clone(), tmp_path)
    with cluster(tmp_path, {"WHO": "0"}, {"WHO": "1"}) as (address, processes):
        build = project.start("build:t", f"scheduler={address}")
        processes[int(started()[0])].kill()
        assert "Wrote build/t/o" in build.communicate(timeout=120)[0]
        project.write({"rules/t.toml": shell("s", "true", pool="verdict", exclusive="card-9", tools=[])})
        build = project.start("validate:t", f"scheduler={address}")
        read_until(build, "wait  t/s: for a worker that has the resource card-9")
        processes[-1].kill()
        printed = build.communicate(timeout=120)[0]
    assert (build.returncode, "Traceback" in printed) == (1, False)
    assert f"The scheduler at {address} was lost" in printed


def test_a_cluster_that_cannot_serve_says_why(team, clone, tmp_path):
    scheduler, remote = team
    project = clone(str(tmp_path) * 200)
    assert "needs a team cache" in project.doit("build:t", scheduler, status=1)
    (tmp_path / "other").mkdir()
    assert "does not have the inputs" in project.doit(
        "build:t", scheduler, status=1, IPUBUILD_REMOTE=str(tmp_path / "other")
    )
    assert "write it like tcp://" in project.doit(
        "build:t", "scheduler=bogus://127.0.0.1", status=1, **remote
    )
    project.write({"rules/t.toml": shell("s", "true", pool="verdict", secrets=["TOKEN"], tools=[])})
    assert "no TOKEN of its own" in project.doit("build:t", scheduler, status=1, TOKEN="hunter2", **remote)


@pytest.fixture
def one_worker(any_remote, sign_as, tmp_path):
    """It signs, and has the card. This gives doit's word, and the policy's line that trusts the worker."""
    trust = sign_as("worker")
    with cluster(tmp_path, CARD) as (address, _):
        yield f"scheduler={address}", trust


def test_what_reads_an_unshared_result_runs_here(one_worker, clone):
    rule = shell("own", "seq 123456 126456 >own", outputs=["own"], shared=False)
    rule += shell("count", "wc -c <own >count", needs=["own"], outputs=["count"])
    (project := clone()).write({"rules/t.toml": rule})
    project.doit("build:t", one_worker[0])
    assert (project.ran(), on_workers(project)) == ({"own", "count"}, set())
    with project.session() as (remote, _):
        assert not remote.link.listing("chunks")
    project.write({"rules/t.toml": rule.replace("wc -c", "wc -l") + 'exclusive = "card"'})
    assert "it reads the result of t/own" in project.doit("build:t", one_worker[0], status=1)


def test_a_worker_does_not_answer_with_a_revoked_result(one_worker, clone, tmp_path):
    (project := clone()).write(
        {"rules/t.toml": shell("s", f"cat {tmp_path}/source >o", outputs=["o"], trace=False)}
    )
    for text in "bad", "good":
        (tmp_path / "source").write_text(text)
        project.doit("build:t", one_worker[0])
        assert (project.read("build/t/o"), on_workers(project)) == (text, {"s"})
        project.doit("cache:revoke", "entry=t/s")


def test_an_untrusted_record_does_not_block_a_worker(one_worker, clone, sign_as):
    scheduler, trust = one_worker
    sign_as(None)
    clone().build()
    (project := clone().remote(trust)).doit("build:t", scheduler)
    assert on_workers(project) == {"upper", "twice"}


def test_a_worker_knows_a_secret_by_the_build_s_name_for_it(team, clone):
    scheduler, remote = team
    rule = "[variables]\ntoken = ''\n" + shell("s", "echo {token} >o", outputs=["o"])
    (project := clone()).write({"rules/t.toml": rule})
    assert "holds a secret" in project.doit("build:t", scheduler, "token=swordfish", status=1, **remote)
