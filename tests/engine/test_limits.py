"""`timeout`, `retries`, `cores` and `memory`, and what a running stage shows."""

import itertools
import signal

import pytest
from clusters import read_until
from projects import is_alive, shell, wait_until

from ipubuild import BuildError, Stage, Target
from ipubuild.core import host
from ipubuild.core.engine import launch

pytestmark = pytest.mark.new_processes


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(launch, "PAUSE", 0)


@pytest.mark.parametrize("trace", [False, True])
def test_a_timeout_ends_every_process_and_keeps_nothing(folder, tmp_path, trace):
    script = f"echo stuck; : >o; setsid sleep 99 & echo $! >>{tmp_path}/pids; wait"
    folder.write(
        {"rules/t.toml": shell("s", script, pool="verdict", timeout="0.5 seconds", retries=1, trace=trace)}
    )
    with pytest.raises(BuildError, match=r"timed out after 0.5 seconds.\nstuck\n.*doit debug:t stage=s$"):
        folder.build()
    pids = (tmp_path / "pids").read_text().split()
    assert [is_alive(pid) for pid in pids] == [False, False]
    assert not list(folder.store.glob("records/*/*"))


def test_a_function_times_out_and_is_tried_again(folder, tmp_path):
    code = f"""
        import os, time
        def work():
            if not os.path.exists("{tmp_path}/tried"):
                os.mkdir("{tmp_path}/tried")
                time.sleep(99)
            return "done"
    """
    folder.write({"work.py": code})
    assert folder.build(Target("t", {"o": Stage("t/s", "work:work", timeout="3 seconds", retries=1)})) == {
        "s"
    }
    assert folder.reason("s") == "try 2 of 2. It timed out after 3 seconds."


@pytest.mark.parametrize(
    "ending, pool, tries",
    [
        ("exit 75", "verdict", 3),
        ("kill -9 $$", "program", 3),
        ("exit 1", "verdict", 1),
        ("exit 1", "program", 1),
    ],
)
def test_only_a_run_that_says_nothing_is_tried_again(folder, tmp_path, ending, pool, tries):
    folder.write(
        {
            "rules/t.toml": shell(
                "s", f"echo >>{tmp_path}/tries; {ending}", outputs=["o"], pool=pool, retries=2
            )
        }
    )
    with pytest.raises(BuildError):
        folder.build()
    assert len((tmp_path / "tries").read_text()) == tries


def test_no_limit_is_in_the_key(folder):
    folder.write({"rules/t.toml": shell("s", ": >o", outputs=["o"])})
    folder.build()
    limits = {"timeout": "1 hour", "retries": 1, "cores": 9, "memory": "1 GB"}
    folder.write({"rules/t.toml": shell("s", ": >o", outputs=["o"], **limits)})
    assert not folder.build()


@pytest.mark.parametrize(
    "share, most", [({"cores": 2}, 2), ({"cores": 9}, 1), ({"memory": "3 GB"}, 3), ({"memory": "99 GB"}, 1)]
)
def test_stages_run_together_as_far_as_their_shares_fit(folder, tmp_path, monkeypatch, share, most):
    monkeypatch.setattr(host, "memory", lambda: 10e9)
    log = tmp_path / "log"
    others = f"until [ $(grep -cx 1 {log}) -ge {most} ]; do sleep 0.01; done"
    script = f"echo 1 >>{log}; {others}; sleep 0.1; echo -1 >>{log}"
    stages = [
        shell(name, f"{script}; : >{name}", outputs=[name], timeout="1 minute", **share) for name in "abcd"
    ]
    folder.write({"rules/t.toml": "".join(stages)})
    folder.build(jobs=4)
    assert max(itertools.accumulate(map(int, log.read_text().split()))) == most


def test_output_is_live_marked_and_masked(folder, tmp_path):
    pause = f"until [ -e {tmp_path}/go ]; do sleep 0.01; done"
    script = f"echo one; printf 'key hunt'; {pause}; printf 'er2\\r\\nend'; : >o"
    folder.write(
        {"rules/t.toml": shell("s", script, outputs=["o"], secrets=["KEY"], timeout="1 minute", trace=False)}
    )
    with folder.start("-v", "2", "build:t", KEY="hunter2") as build:
        read_until(build, "[t/s] one")
        (tmp_path / "go").touch()
        lines = build.stdout.read().splitlines()
    assert lines[:2] == ["[t/s] key ${KEY}", "[t/s] end"]
    assert lines[2].startswith("done  t/s")
    assert lines[3].startswith("Wrote")
    assert "[t/s]" not in folder.doit("-a", "build:t")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_stage_shows_its_last_lines(folder, tmp_path, number):
    script = f"seq 100; echo $KEY; touch {tmp_path}/stuck; sleep 99"
    folder.write({"rules/t.toml": shell("s", script, outputs=["o"], secrets=["KEY"])})
    build = folder.start("build:t", KEY="hunter2")
    wait_until((tmp_path / "stuck").exists)
    build.send_signal(number)
    printed = build.communicate(timeout=60)[0]
    assert "stop  t/s: it was interrupted. Its last lines were:\n82\n" in printed
    assert "\n100\n${KEY}\n" in printed
