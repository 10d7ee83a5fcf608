"""`[figures]`, in locks, the gate and its reports."""

import json
import re
import tomllib
from decimal import Decimal
from xml.etree import ElementTree

import pytest
from cards import models
from projects import DODO, git, shell

from ipubuild.core.tasks.checks import bounds

A, B = "card/models/a.model", "card/models/b.model"


def locked(project, name="t"):
    return tomllib.loads(project.read(f"rules/{name}.lock")).get("figures", {})


def checks(project):
    return {each["check"]: each for each in json.loads(project.read("build/gate-t.json"))["checks"]}


def test_a_lock_refuses_a_worse_figure_unless_it_is_accepted(carded):
    carded.doit("lock:t")
    before = carded.read("rules/t.lock")
    assert locked(carded) == {A: {"cycles": 1000, "cosine": 0.999}, B: {"cycles": 10000, "cosine": 0.999}}
    assert carded.card_runs() == 2

    carded.plan(cycles=2000, cosine=0.995)
    said = carded.doit("lock:t", status=1)
    assert f"cycles of {A}: 1,000 -> 2,000 (+1,000, +100.00%), which is worse" in said
    assert "`doit lock:t accept=cosine,cycles`" in said
    said = carded.doit("lock:t", "accept=cycles", status=1)
    assert "cycles of" not in said and "0.999 -> 0.995 (-0.004, -0.40%)" in said
    assert "Did you mean 'cosine'?" in carded.doit("lock:t", "accept=cycles,cosin", status=1)
    assert carded.read("rules/t.lock") == before

    carded.doit("lock", "accept=cycles, cosine", "gate:t")
    assert locked(carded)[A] == {"cycles": 2000, "cosine": 0.995}
    assert carded.card_runs() == 2


@pytest.mark.parametrize(
    "cycles, cosine, status", [(1010, 0.998, 0), (1011, 0.999, 1), (1000, 0.9979, 1), (1, 1, 0)]
)
def test_the_tolerance_is_exact_and_has_one_side(carded, cycles, cosine, status):
    carded.doit("lock:t")
    carded.plan(cycles, cosine)
    carded.doit("gate:t", status=1)
    assert checks(carded)["figures"]["status"] == ("failed" if status else "passed")
    carded.doit("lock:t", status=status)


def test_a_limit_always_holds(carded):
    carded.plan(cosine=0.99)
    carded.doit("lock:t", "gate:t")
    carded.plan(cosine=0.9899)
    assert "past its limit of 0.99" in carded.doit("lock:t", "accept=cosine", status=1)
    carded.plan(cosine=0.99)
    carded.write({"rules/t.toml": carded.read("rules/t.toml").replace("0.99 }", "0.995 }")})
    carded.doit("gate:t", status=1)
    assert {name: each["status"] for name, each in checks(carded).items() if each["status"] == "failed"} == {
        "figures": "failed"
    }


def test_the_gate_holds_figures_of_equal_bytes_and_reports_them_three_ways(carded):
    carded.doit("lock:t")
    carded.write({"rules/t.lock": carded.read("rules/t.lock").replace("10_000", "5_000")})
    assert f"cycles of {B}: 5,000 -> 10,000" in carded.doit("gate:t", status=1)
    assert checks(carded)["check"]["status"] == "passed"
    rows = json.loads(carded.read("build/gate-t.json"))["figures"]["t"]
    assert [(row["source"], row["value"], row["locked"]) for row in rows if row["status"] == "worse"] == [
        (B, 10000, 5000)
    ]
    suite = ElementTree.parse(carded.root / "build/gate-t.xml")
    assert suite.find(f".//property[@name='t/{A}/cosine']").get("value") == "0.999"
    assert suite.find(".//*[@name='figures:t']/failure") is not None
    assert f"|\n| cycles | t/{B} | 10,000 | +100.00% from 5,000 | **worse**" in carded.read("build/gate-t.md")


def test_a_lock_from_before_the_figures_opens_and_cannot_pass_for_them(carded):
    carded.doit("lock:t")
    carded.write({"rules/t.lock": re.sub(r"\[figures[^[]*", "", carded.read("rules/t.lock"))})
    carded.doit("check:t")
    assert f"rules/t.lock has no cycles of {A}" in carded.doit("gate:t", status=1)
    carded.doit("lock:t", "gate:t")


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_merge_conflict_lets_no_worse_figure_in(carded, is_committed):
    carded.doit("lock:t")
    carded.commit()
    carded.write({"rules/t.lock": "<<<<<<< HEAD\n"})
    if is_committed:
        carded.commit()
    carded.plan(cycles=2000)
    assert "1,000 -> 2,000" in carded.doit("lock:t", status=1)


def test_a_failed_verdicts_figures_are_never_locked(carded):
    carded.plan(cycles=1, word="wrong")
    assert "of a failed verdict cannot be locked" in carded.doit("lock:t", status=1)
    carded.doit("gate:t", status=1)
    assert checks(carded)["figures"]["status"] == "failed"
    carded.write({"rules/t.toml": models(carded.runs, bounds="")})
    assert f"gets no figures from {A}" in carded.doit("lock:t")
    assert locked(carded) == {}


def test_figures_with_no_bounds_are_only_shown(carded):
    carded.write({"rules/t.toml": models(carded.runs, bounds="")})
    carded.doit("lock:t")
    carded.plan(cycles=2000)
    assert "1,000 -> 2,000" in carded.doit("lock:t", "gate:t")
    assert "figures" not in checks(carded) and "| 20,000 |" in carded.read("build/gate-t.md")


@pytest.mark.parametrize(
    "bounds, complaint",
    [
        ('cycels = { better = "lower" }', "no stage of t gives that figure. Did you mean 'cycles'?"),
        ("cycles = { limit = 1 }", 'figures.cycles.better must be "lower" or "higher"'),
        ('cycles = { better = "lower", tolerence = 1 }', "Did you mean 'tolerance'?"),
        ('cycles = { better = "lower", tolerance = "1" }', "or a percentage"),
        ('cycles = { better = "lower", tolerance = -1 }', "a number from 0"),
        ('cycles = { better = "lower", limit = nan }', "must be a finite number"),
        ("cycles = 5", "figures.cycles must be a table"),
    ],
)
def test_a_wrong_bound_fails_both(carded, bounds, complaint):
    carded.write({"rules/t.toml": models(carded.runs, f"[figures]\n{bounds}\n")})
    for task in "lock:t", "gate:t":
        assert complaint in carded.doit(task, status=1)


def test_a_target_of_verdicts_alone_has_a_lock_for_its_figures(folder):
    rule = shell("card", "cat in", inputs=["in"], pool="verdict", figures=["n"])
    folder.write({"rules/t.toml": f'[figures]\nn.better = "higher"\n{rule}', "in": "n=2"})
    assert "rules/t.lock is missing, so nothing holds n of card" in folder.doit("gate", status=1)
    folder.doit("lock", "gate")
    folder.write({"in": "n=1"})
    assert "2 -> 1" in folder.doit("gate", status=1)


def test_a_target_with_no_lock_can_have_limits(folder):
    rule = shell("s", "tee out <in", inputs=["in"], outputs=["out"], figures=["n"])
    top = '[gate]\ncheck = false\nrepro = false\n[figures]\nn = { better = "lower", limit = 5 }\n'
    for text, status in ("n=5", 0), ("n=6", 1):
        folder.write({"rules/t.toml": top + rule, "in": text})
        folder.doit("gate", status=status)


def test_a_functions_verdict_runs_for_a_lock_only_if_it_may_matter(folder):
    work = """
        import ipubuild

        def card() -> ipubuild.Verdict:
            ipubuild.figure("n", 3)
            return ipubuild.Verdict(True, "")
    """
    card = 'ipubuild.Stage("t/card", "work:card", pool="verdict", after=["flash"])'
    action = f'ipubuild.Action("", needs=[{card}])'
    target = f'ipubuild.Target("t", {{"in": ipubuild.File("work.py")}}, actions={{"validate": {action}}}'
    for settings, figures in ({}, {}), ({"figures": {"n": {"better": "lower"}}}, {"card": {"n": 3}}):
        dodo = DODO.replace("tasks()", f"tasks({target}, settings={settings}))")
        folder.write(
            {"dodo.py": f"{dodo}\ndef task_flash(): return {{'actions': ['touch flashed']}}", "work.py": work}
        )
        folder.doit("lock:t")
        assert locked(folder) == figures and folder.ran() == set(figures)
        assert (folder.root / "flashed").exists() == bool(figures)


def test_a_rules_own_variable_may_be_called_accept(folder):
    folder.write(
        {"rules/t.toml": "[variables]\naccept = 0\n" + shell("s", "echo {accept} >o", outputs=["o"])}
    )
    folder.doit("lock:t", "accept=1")
    assert (folder.root / "rules/t@accept=1.lock").exists()


def test_compare_shows_the_figures_that_are_known_and_runs_no_card(carded):
    carded.commit()
    carded.doit("build:t")
    carded.plan(cycles=1500)
    assert f"No figures are known for t/{A}" in carded.doit("compare:t", "base=HEAD", status=1)
    assert carded.card_runs() == 2
    carded.doit("build:t")
    assert f"cycles of {A}: 1,000 -> 1,500" in carded.doit("compare:t", "base=HEAD", status=1)
    (target,) = json.loads(carded.read("build/compare-t.json"))["targets"]
    assert (target["base_figures"][B]["cycles"], target["figures"][B]["cycles"]) == (10000, 15000)


@pytest.mark.parametrize("is_accepted", [False, True])
def test_the_gates_log_tells_what_changed_since_a_base(carded, is_accepted):
    carded.doit("lock:t")
    carded.commit()
    assert "What changed" not in carded.doit("gate", "base=HEAD")
    carded.plan(cycles=2000)
    carded.write({"README": "No stage reads it."})
    if is_accepted:
        carded.doit("lock:t", "accept=cycles")
    carded.commit()
    said = carded.doit("gate", "base=HEAD^", status=0 if is_accepted else 1, IPUBUILD_CACHE_DIR="cache/ci")
    account = said.partition("What changed in t since HEAD^")[2]
    assert "Inputs:\n    file changed: src/plan (in compiler/make)\n    There are no two" in account
    assert "changed: models/a.pkg, models/b.pkg" in account
    assert f"cycles of {B}: 10,000 -> 20,000 (+10,000, +100.00%)" in account
    assert "file changed: src/plan" in carded.read("build/gate.md")
    failures = ElementTree.parse(carded.root / "build/gate.xml").findall(".//failure")
    assert ["src/plan" in each.text for each in failures] == ([] if is_accepted else [True, True])


def test_git_names_the_inputs_of_a_build_that_fails(carded):
    carded.doit("lock:t")
    carded.commit()
    carded.write({"src/plan": "if"})
    assert "It does not build. Git lists these changed files: src/plan" in carded.doit(
        "gate:t", "base=HEAD", status=1
    )


def test_only_a_misspelt_base_fails_the_gate(carded):
    git(carded.root, "commit", "-q", "--allow-empty", "-m", "Nothing yet")
    carded.doit("lock:t")
    carded.commit()
    assert "base skipped: HEAD^ has no dodo.py" in carded.doit("gate:t", "base=HEAD^")
    assert "base ERROR: base=nope is neither" in carded.doit("gate:t", "base=nope", status=1)
    assert checks(carded)["figures"]["status"] == "passed"


def test_a_figure_cannot_slip_away_or_get_worse_under_another_name(carded):
    carded.doit("lock:t")
    rule = carded.read("rules/t.toml")
    before, _, after = rule.rpartition("models/*.model")
    carded.write({"rules/t.toml": f"{before}models/b*.model{after}"})
    assert f"has cycles of {A}, cosine of {A}, which nothing gives now" in carded.doit("gate:t", status=1)

    carded.write({"rules/t.toml": rule.replace("stage.card", "stage.device")})
    carded.plan(cycles=2000)
    assert f"device/models/a.model, in place of {A}: 1,000 -> 2,000" in carded.doit("lock:t", status=1)
    carded.plan()
    carded.doit("lock:t")
    (carded.root / "models/a.model").unlink()
    carded.doit("lock:t", "gate:t")


def test_the_worst_breaches_come_first():
    held = {"n": bounds.Bound("lower", Decimal(0), False, 100)}
    now, before = {"a": 11, "b": 30, "c": 101}, {"a": 10, "b": 10, "c": 100}
    sides = ({source: {"n": value} for source, value in each.items()} for each in (now, before))
    assert [each.source for each in bounds.breaches(held, *sides)] == ["c", "b", "a"]


def test_a_looser_bound_is_named(carded):
    carded.doit("lock:t")
    carded.commit()
    carded.write({"rules/t.toml": carded.read("rules/t.toml").replace("1%", "90%")})
    assert "within 1% -> lower is better, within 90%" in carded.doit("gate:t", "base=HEAD")


@pytest.mark.parametrize("is_mended", [False, True])
def test_no_report_quotes_a_secret(carded, is_mended):
    def write(script, word):
        run = ["sh", "-c", f"echo {script} {word[0]} >out", "--password", f"{word}-passw0rd"]
        rule = shell("s", "", run=run, outputs=["out"], secrets=["LICENCE"])
        carded.write({"rules/t.toml": f'{rule}env.URL = "https://bob:{word}-passw0rd@example.invalid"'})

    licence = {"LICENCE": "hunter2-and-more"}
    write("$LICENCE", "old")
    carded.doit("build:t", "lock:t", **licence)
    carded.commit()
    write("nothing" if is_mended else "$LICENCE", "new")
    said = [carded.doit(task, "base=HEAD", status=1, **licence) for task in ("gate:t", "compare:t")]
    said.append(carded.doit("compare:t", "base=build", status=1, **licence))
    carded.doit("report:t", "base=HEAD", **licence)
    reports = [file.read_text() for file in carded.root.glob("build/*.*")]
    assert "holds the value of LICENCE" in said[0] and "setting changed: URL" in said[0] and len(reports) > 5
    assert not [text for text in said + reports if "hunter2" in text or "passw0rd" in text]
