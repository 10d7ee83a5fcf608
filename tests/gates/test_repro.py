"""Plants real nondeterminism in stages. The cache is warm, so only a second build can find it."""

import json
import os
import shutil
import sys
from xml.etree import ElementTree

import pytest
from projects import Folder, shell

STAGES = """
import datetime, locale, os, pathlib, time
import numpy as np

def start() -> list[str]:
    return [f"site{number}" for number in range(40)]

def timestamp(names: list[str]) -> str:
    return f"{names[0]}\\nbuilt in {datetime.date.today().year}"

def order(names: list[str]) -> list[str]:
    return list(set(names))

def path(names: list[str]) -> bytes:
    return bytes(100) + __file__.encode()

def unseeded(names: list[str]) -> dict:
    return {"names": names, "noise": np.random.default_rng().random(4)}

def workers(names: list[str]) -> dict:
    return {"shards": os.cpu_count()}

def machine(names: list[str]) -> dict:
    return {
        "home": str(pathlib.Path.home()),
        "zone": time.strftime("%z"),
        "locale": os.environ.get("LANG", ""),
    }

def child(names: list[str]) -> str:
    return os.popen("date +%s").read()

def end(value: pathlib.Path) -> bytes:
    return value.read_bytes()
"""
DODO = """
import ipubuild
from ipubuild import Stage, Target

DOIT_CONFIG = ipubuild.doit_config()

def target(name):
    start = Stage(f"{name}/start", "planted:start")
    middle = Stage(f"{name}/middle", f"planted:{name}", {"names": start}, env=["TZ"])
    return Target(name, {"out": Stage(f"{name}/end", "planted:end", {"value": middle})})

def task_ipubuild():
    return ipubuild.tasks(*map(target, "timestamp order path unseeded workers machine child".split()))
"""
SHOWN = {
    "timestamp": ["from line 2", "-built in 2", "+built in 2"],
    "order": ["the same 40 entries in another order"],
    "path": ["offset", "ipubuild-"],
    "unseeded": ["noise: 4 of 4 elements differ"],
    "workers": [f"shards: {os.cpu_count()} -> "],
    "machine": ["home: ", "zone: ", "locale: "],
    "child": ["from line 1"],
    "date": ["day:", "from line 1"],
    "seconds": ["time:", "from line 1"],
}


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("planted"), {"dodo.py": DODO, "planted.py": STAGES})
    folder.write({"rules/date.toml": shell("middle", "date +%F >day", outputs=["day"])})
    folder.write({"rules/seconds.toml": shell("middle", "date +%s >time", outputs=["time"])})
    caches = {"IPUBUILD_CACHE_DIR": "", "IPUBUILD_REMOTE": "off"}
    folder.doit("lock", **caches)
    folder.doit("gate", status=1, **caches)
    assert not folder.ran()
    return folder


@pytest.mark.parametrize("plant", SHOWN)
def test_the_gate_names_the_stage_and_shows_what_differs(gated, plant):
    if plant == "date" and not shutil.which("faketime"):
        pytest.skip("faketime is not installed")
    checks = json.loads(gated.read("build/gate.json"))["checks"]
    check, repro, _ = (each for each in checks if each["target"] == plant)
    assert check["status"] == "passed"
    assert (repro["status"], repro["first_diverged_stage"]) == ("failed", f"{plant}/middle")
    for words in SHOWN[plant]:
        assert words in "\n".join(repro["details"])
    case = ElementTree.parse(gated.root / "build/gate.xml").find(
        f".//testcase[@name='repro:{plant}']/failure"
    )
    assert f"{plant}/middle" in case.get("message")
    assert f"{plant}/middle" in gated.read("build/gate.md")


def test_a_remote_is_neither_read_nor_written(folder, tmp_path):
    rule = shell("noise", "od -N16 /dev/urandom >out", outputs=["out"], tools=[])
    folder.write({"rules/t.toml": rule})
    remote = tmp_path / "remote"
    remote.mkdir()
    folder.doit("build:t", IPUBUILD_REMOTE=str(remote))
    before = {path: path.read_bytes() for path in remote.rglob("*") if path.is_file()}
    assert before
    assert "diverged is t/noise" in folder.doit("repro:t", status=1, IPUBUILD_REMOTE=str(remote))
    assert before == {path: path.read_bytes() for path in remote.rglob("*") if path.is_file()}


def test_inputs_outside_the_project_are_found_and_nothing_is_left(folder, tmp_path):
    for name in "sdk/lib", "home/sdk/lib", "temporary/kept":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("lib")
    rule = shell(
        "sum", "cksum large é >out", inputs=["large", "é"], outputs=["out"], tools=["../sdk", "~/sdk"]
    )
    folder.write({"rules/t.toml": rule, "é": "small", "large": "x" * (17 << 20)})
    places = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "temporary")}
    assert "byte-identical" in folder.doit("repro:t", f"python={sys.executable}", **places)
    assert [path.name for path in (tmp_path / "temporary").iterdir()] == ["kept"]
    assert (tmp_path / "sdk/lib").exists() and (folder.root / "large").exists()


def test_a_policy_behind_a_link_is_left_alone(chain, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/policy.toml").write_text("version = 1")
    (chain.root / "cache").symlink_to(tmp_path / "shared")
    chain.doit("repro:t")
    assert chain.read("cache/policy.toml") == "version = 1"


def test_a_second_build_that_does_nothing_is_no_pass(chain):
    assert "built nothing" in chain.doit("repro:t", f"python={shutil.which('true')}", status=1)
    assert "names no program" in chain.doit("repro:t", "python=pyhton", status=1)


@pytest.mark.skipif(not shutil.which("faketime"), reason="faketime is not installed")
def test_a_command_sees_another_year(folder):
    folder.write({"rules/t.toml": shell("year", "date -u +%Y >out", outputs=["out"])})
    assert "diverged is t/year" in folder.doit("repro:t", status=1)


@pytest.mark.skipif(not shutil.which("faketime"), reason="faketime is not installed")
def test_faketime_leaves_no_shared_memory_and_may_fail_to_start(folder, tmp_path):
    once = f'mkdir {tmp_path}/failed 2>/dev/null && exit 1; exec {shutil.which("faketime")} "$@"'
    (tmp_path / "faketime").write_text(f"#!/bin/sh\n{once}")
    (tmp_path / "faketime").chmod(0o755)
    script = f'echo "$FAKETIME_SHARED" >{tmp_path}/names; exec touch o'
    folder.write({"rules/t.toml": shell("s", script, outputs=["o"])})
    folder.doit("repro:t", PATH=f"{tmp_path}:{os.environ['PATH']}")
    _, memory = (tmp_path / "names").read_text().split()
    assert not os.path.lexists(f"/dev/shm{memory}")


DEADLOCK = "import os, threading\nif 'FAKETIME' in os.environ:\n    {}\nopen('o', 'w')"


@pytest.mark.skipif(not shutil.which("faketime"), reason="faketime is not installed")
@pytest.mark.parametrize("fault", ["threading.Event().wait()", "exit('the licence has expired')"])
def test_a_command_that_cannot_stand_faketime_runs_without_it(folder, fault):
    rule = shell("s", "", run=[sys.executable, "-c", DEADLOCK.format(fault)], outputs=["o"])
    folder.write({"rules/t.toml": rule + shell("other", "sleep 1.2; touch p", outputs=["p"])})
    assert "ran with the real clock: t/s." in folder.doit("repro:t")
