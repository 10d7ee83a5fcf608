"""`report:T`: what it runs, which file it writes, and how it exits. See test_report_browser.py too."""

import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest
from projects import CHAIN, DODO, shell, wait_until

from ipubuild.core.tasks.report.render import lines


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.builder = TreeBuilder()
        self.feed(text)
        self.root = self.builder.close()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, dict(attrs))
        if tag in ("meta", "input", "img"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)

    def part(self, name):
        return self.root.find(f".//*[@id='{name}']")

    def text(self, name):
        return " ".join("".join(self.part(name).itertext()).split())

    def timeline(self):
        """Each stage's outcome and reason."""
        rows = self.root.iterfind(".//div[@class='timeline']")
        return {row[0].text: (row[1][0].text, row[4][-1].text) for row in rows}


def page_of(project, stem):
    return Page(project.read(f"build/{stem}.report.html"))


def report(project, target, *before, status=0):
    assert f"Wrote build/{target}.report.html" in project.doit(*before, f"report:{target}", status=status)
    return page_of(project, target)


def test_it_shows_the_last_build_that_did_work_and_the_verdict(project):
    page = report(project, "vit")
    stages = page.timeline()
    assert stages.pop("reference") == stages.pop("validate") == ("not run", None)
    assert set(stages.values()) == {("ran", "not built here before")}
    assert "not run vit/validate" in page.text("verdicts") and page.text("status") == "built"

    project.write({"rules/vit.toml": project.read("rules/vit.toml").replace("seed = 0", "seed = 1")})
    project.doit("build:vit")
    expected = {name.split("/", 1)[-1]: (row["outcome"], row["reason"]) for name, row in project.rows.items()}
    assert {outcome for outcome, _ in expected.values()} == {"ran", "local"}
    project.write({"rules/vit.toml": project.read("rules/vit.toml") + "[validate]\nmin_cosine = 0.9999\n"})
    project.doit("validate:vit", status=1)
    page = report(project, "vit")
    judged = {"reference": ("ran", "not built here before"), "validate": ("failed", "not built here before")}
    assert page.timeline() == expected | judged
    assert re.search(r"failed vit/validate .* lowest cosine 0\.99.* For seed", page.text("verdicts"))
    assert page.text("status") == "failed"
    assert not re.search(r"\b(src|href)=(?!.#)|url\(|@import", project.read("build/vit.report.html"))


def test_a_command_target_has_its_stages_and_its_lock(chain):
    page = report(chain, "t", "lock:t")
    assert page.timeline().keys() == {"upper", "twice"}
    assert "passed check:t" in page.text("verdicts") and page.text("status") == "passed"
    chain.write({"in.txt": "b"})
    assert "failed check:t the delivered bytes differ" in report(chain, "t").text("verdicts")


def test_a_damaged_search_state_costs_only_its_own_part(project):
    project.write({"build/vit.search.json": '{"version": 4, "history": ['})
    page = report(project, "vit")
    assert "vit.search.json is not valid JSON" in page.text("search") and page.text("status") == "built"


def test_the_last_run_is_that_of_the_last_build(chain):
    report(chain, "t")
    assert chain.ran() == {"upper", "twice"}  # The report was that build.
    chain.write({"in.txt": "A"})
    chain.doit("build:t")
    built = chain.read("build/last-run.json")
    report(chain, "t")
    assert chain.read("build/last-run.json") == built

    chain.write({"in.txt": "b", "rules/t.toml": CHAIN.replace("cat upper", "cat absent")})
    chain.doit("build:t", status=1)
    built = chain.read("build/last-run.json")
    report(chain, "t", status=1)
    assert chain.read("build/last-run.json") == built and chain.ran() == {"upper"}
    chain.write({"rules/u.toml": CHAIN})
    chain.doit("build:u")
    built = chain.read("build/last-run.json")
    report(chain, "t", status=1)
    assert chain.read("build/last-run.json") == built


def test_a_failed_build_s_timeline_is_not_an_earlier_one_s(chain):
    chain.doit("build:t")
    chain.write({"rules/t.toml": CHAIN.replace("cat upper", "cat absent")})
    stages = report(chain, "t", "build:t", status=1).timeline()
    assert stages["upper"] == ("local", "unchanged") and stages["twice"][0] == "failed"


def test_after_a_failure_in_its_own_command_it_runs_nothing(folder, tmp_path):
    count = f"echo ran >>{tmp_path}/count; exit 3"
    folder.write({"rules/t.toml": shell("a", count, outputs=["a"]), "rules/u.toml": CHAIN, "in.txt": "a"})
    folder.doit("build:t", "report:t", "report:u", status=1)
    assert (tmp_path / "count").read_text() == "ran\n" and not folder.ran()
    assert page_of(folder, "t").text("failures").count("exited with status 3") == 1
    assert page_of(folder, "u").text("status") == "not built"


def test_a_failed_ordinary_task_is_on_the_page(chain):
    report(chain, "t", "lock:t")
    chain.write({"dodo.py": DODO + "def task_generate():\n    return {'actions': ['exit 4']}\n"})
    page = report(chain, "t", "generate", status=1)
    assert page.text("status") == "failed" and "failed generate" in page.text("failures")


@pytest.mark.parametrize("task, status", [("report:t", 3), ("report", 1)])
def test_a_broken_rule_replaces_the_page(chain, task, status):
    report(chain, "t", "lock:t", "build:t")
    chain.write({"rules/t.toml": CHAIN + "misspelt = 1\n"})
    chain.doit(task, status=status)
    page = page_of(chain, "t")
    assert page.text("status") == "failed" and "misspelt" in page.text("failures")
    assert "build/t/ holds other bytes" in page.text("delivered")


def test_another_reporter_s_output_stays_whole(folder):
    folder.write({"rules/t.toml": shell("a", "exit 3", outputs=["a"])})
    assert json.loads(folder.doit("-r", "json", "build:t", "report:t", status=1))["tasks"]
    assert page_of(folder, "t").text("status") == "failed"


@pytest.mark.parametrize("script, status, word", [("true", 0, "passed"), ("false", 1, "failed")])
def test_what_needs_a_verdict_waits_for_it(folder, script, status, word):
    after = shell("ship", "echo x >out", needs=["test"], outputs=["out"])
    folder.write({"rules/t.toml": shell("test", script, pool="verdict") + after})
    page = report(folder, "t")
    assert {outcome for outcome, _ in page.timeline().values()} == {"not run"} and not folder.ran()
    assert page.text("status") == "not built"
    folder.doit("t/test", status=status)
    page = report(folder, "t", status=status)
    assert page.text("status") == word and page.part("failures") is None
    assert page.timeline()["ship"][0] == ("not run" if status else "ran")


def test_a_run_that_gave_no_verdict_shows_its_output(folder):
    folder.write({"rules/t.toml": shell("test", "echo the card is $((1 + 1)) busy; exit 75", pool="verdict")})
    page = report(folder, "t", "validate:t", status=1)
    assert page.text("status") == "failed" and "the card is 2 busy" in page.text("failures")
    page = report(folder, "t")
    assert page.text("status") == "not run" and "the card is 2 busy" in page.text("verdicts")


def test_each_set_of_variables_has_its_own_page_and_lock(folder):
    rule = '[variables]\nlevel = "2"\n' + shell("a", "echo {level} >a", outputs=["a"])
    folder.write({"rules/t.toml": rule})
    folder.doit("lock:t", "report:t", "level=0")
    page = page_of(folder, "t@level=0")
    assert "level=0" in page.text("variant") and "rules/t@level=0.lock" in page.text("verdicts")
    assert not (folder.root / "build/t.report.html").exists()
    folder.doit("report:t", "level=2")
    assert page_of(folder, "t").part("variant") is None
    folder.write({"rules/t.toml": rule + "misspelt = 1\n"})
    folder.doit("report:t", "level=0", status=3)
    assert [page_of(folder, stem).text("status") for stem in ("t", "t@level=0")] == ["built", "failed"]


def test_the_gate_links_each_page_and_the_page_has_its_findings(chain):
    chain.write({"rules/a (b).toml": shell("a", "date +%N >a", outputs=["a"])})
    chain.doit("lock", "gate", status=1)
    assert "Reports: [a (b)](a%20%28b%29.report.html), [t](t.report.html)" in chain.read("build/gate.md")
    assert page_of(chain, "t").text("status") == "passed"
    page = page_of(chain, "a (b)")
    assert page.text("status") == "failed" and "failed repro:a (b)" in page.text("verdicts")
    assert "failed repro:a (b)" in report(chain, "a (b)").text("verdicts")
    chain.write({"rules/a (b).toml": shell("a", "echo steady >a", outputs=["a"])})
    assert report(chain, "a (b)", "lock:a (b)").text("status") == "passed"


def test_a_build_that_is_killed_leaves_no_old_page(folder, tmp_path):
    folder.write({"rules/t.toml": shell("test", "true", pool="verdict")})
    assert report(folder, "t", "validate:t").text("status") == "passed"
    folder.write({"rules/t.toml": shell("test", f"touch {tmp_path}/started; sleep 60", pool="verdict")})
    with folder.start("validate:t", "report:t") as process:
        wait_until((tmp_path / "started").exists)
        process.kill()
    assert not (folder.root / "build/t.report.html").exists()


def test_saved_files_have_stages_only_if_they_are_the_locked_ones(chain):
    chain.doit("build:t")
    shutil.copytree(chain.root / "build", chain.root / "saved")
    assert "byte-identical" in report(chain, "t", "lock:t", "base=saved").text("comparison")
    chain.write({"in.txt": "b"})
    page = report(chain, "t", "base=saved")
    assert "-A1 +B1" in page.text("comparison")
    assert [row[0].text for row in page.part("stage-changes")[1]] == ["upper", "twice"]
    assert "do not record their stages" in report(chain, "t", "lock:t", "base=saved").text("changed-stages")


@pytest.mark.parametrize("base, fault", [("nowhere", "is neither a file"), ("dodo.py", "holds no package")])
def test_a_bad_base_fails_and_the_rest_is_written(project, base, fault):
    page = report(project, "vit", f"base={base}", status=1)
    assert fault in page.text("comparison") and page.part("cycles") is not None


@pytest.mark.parametrize(
    "output, expected",
    [
        ("\x1b[1;31merror\x1b[m\x1b[K: a\x1b(B [b]", ["error: a [b]"]),
        ("\x1b]8;;file:///x\x1b\\link\x1b]8;;\x1b\\ \x1b]0;title\x07\x1b[?25lz\x07\0", ["link z"]),
        ("a\r\n\tb\r\n", ["a", "\tb"]),
        ("10%\r50%\rdone\nnext", ["done", "next"]),
    ],
)
def test_output_loses_its_escape_codes_and_none_of_its_text(output, expected):
    assert lines(output) == expected
