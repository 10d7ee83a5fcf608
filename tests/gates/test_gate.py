import json
from xml.etree import ElementTree

import pytest
from projects import CHAIN, DODO, shell

from ipubuild.core.tasks.checks.outcome import Outcome, outcome_of
from ipubuild.core.tasks.gate import formats

QUICK = CHAIN + "[gate]\nrepro = false\n"


def statuses(folder, file="build/gate.json"):
    return {
        f"{each['check']}:{each['target']}": each["status"]
        for each in json.loads(folder.read(file))["checks"]
    }


def test_a_device_runs_once_and_its_failure_stands(chain, tmp_path):
    runs = tmp_path / "runs"
    script = f"echo >>{runs}; date +%N >log; grep -q A out"
    chain.write(
        {"rules/t.toml": CHAIN + shell("card", script, needs=["twice"], outputs=["log"], pool="verdict")}
    )
    chain.write({"rules/device.toml": shell("test", "test -s out", targets=["t"], pool="verdict")})
    chain.doit("lock")
    assert not runs.exists() and not (chain.root / "rules/device.lock").exists()
    chain.doit("gate")
    assert statuses(chain) == {
        **{"check:device": "skipped", "repro:device": "skipped", "validate:device": "passed"},
        **{"check:t": "passed", "repro:t": "passed", "validate:t": "passed"},
    }
    assert runs.read_text() == "\n"

    chain.write({"in.txt": "b"})
    chain.doit("lock:t", "gate:t", status=1)
    assert "stands" in chain.doit("gate:t", status=1)
    assert statuses(chain, "build/gate-t.json")["validate:t"] == "failed"
    assert runs.read_text() == "\n\n"


def test_opting_out_is_listed_and_ignoring_hides_nothing(chain):
    chain.write({"rules/t.toml": QUICK})
    chain.doit("lock:t", "gate")
    assert "repro = false" in chain.read("build/gate.md")
    assert ElementTree.parse(chain.root / "build/gate.xml").find(".//*[@name='repro:t']/skipped") is not None

    chain.write({"in.txt": "b"})
    chain.doit("ignore", "check:t", "build:t", "t/upper")
    chain.doit("gate", "gate", status=1)
    assert statuses(chain)["check:t"] == "failed"
    chain.doit("ignore", "gate")
    assert "gate did not run" in chain.doit("gate", status=1)


def test_one_fault_hides_no_other_result(chain):
    broken = {
        "rules/syntax.toml": "[stage",
        "rules/typo.toml": CHAIN + "[gate]\nrepo = false",
        "rules/word.toml": CHAIN + '[gate]\ncheck = "no"\nrepro = false',
        "rules/crash.toml": shell("a", "exit 3", outputs=["a"]),
        "rules/gone.lock": "",
    }
    chain.write({"rules/t.toml": QUICK})
    chain.doit("lock:t")
    chain.write(broken)
    assert "Did you mean 'repro'?" in chain.doit("gate", status=1)
    found = statuses(chain)
    assert found["check:t"] == "passed"
    for name in "check:syntax", "repro:typo", "check:word", "repro:crash", "check:gone":
        assert found[name] == "error"


@pytest.mark.parametrize("rules", [{}, {"rules/t.toml": QUICK + "check = false"}])
def test_a_gate_that_checks_nothing_fails(folder, rules):
    folder.write({"in.txt": "a", **rules})
    assert "no check ran" in folder.doit("gate", status=1)
    assert json.loads(folder.read("build/gate.json"))["passed"] is False


def test_tasks_that_write_inputs_run_first(folder):
    writer = "\ndef task_write():\n    return {'actions': ['echo a >in.txt']}\n"
    rule = shell("copy", "cp in.txt out", inputs=["in.txt"], outputs=["out"], after=["write"])
    folder.write({"dodo.py": DODO + writer, "rules/t.toml": rule})
    for task in "lock:t", "gate":
        folder.doit(task)
        (folder.root / "in.txt").unlink()


def test_only_the_compiler_s_targets_are_judged_ahead_of_their_turn(folder):
    model = 'graph = "mlp"\nprecision = "fp16"\ntiles = 4\n'
    model += "config = { tokens = 4, width = 16, hidden = 16, layers = 1 }"
    later = shell("card", "true", pool="verdict")
    folder.write({"in.txt": "a", "rules/a.toml": CHAIN, "rules/b.toml": later, "rules/m.toml": model})
    said = folder.doit("-n", "2", "gate", status=1)  # Nothing has a lock.
    assert said.index("run   m/") < said.index("repro:a passed") < said.index("run   b/card")
    assert statuses(folder)["validate:m"] == "passed"


def test_an_exit_with_status_0_is_an_error():
    assert outcome_of("check", "t", lambda: exec("raise SystemExit(0)")).is_bad


def test_a_tools_words_stay_text_in_the_reports():
    words = "<b>a|b</b> \x1b[31m\0 ]]>"
    outcomes = [Outcome("failed", words, ["```", "# one\r# two"], check="validate", target="t")]
    failure = ElementTree.fromstring(formats.as_junit(formats.Report(outcomes))).find(".//failure")
    assert failure.get("message") == "<b>a|b</b> \ufffd[31m\ufffd ]]>"
    markdown = formats.as_markdown(formats.Report(outcomes))
    assert r"\<b\>a\|b" in markdown and markdown.endswith("    ```\n    # one\n    # two\n")
