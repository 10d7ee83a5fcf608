"""`[gate]` with `check = false` and `compare = false`, for a tool that the project builds and then uses."""

import json

import pytest
from projects import CHAIN, git, shell

OPTED_OUT = "[gate]\ncheck = false\ncompare = false\nrepro = false\n"
COMPILER = shell("link", "cp cc.sh cc", inputs=["cc.sh"], outputs=["cc"])
MODELS = shell("pack", "sh cc >package", targets=["compiler"], outputs=["package"])


def commit(root):
    git(root, "init", "-q")
    git(root, "add", ".")
    git(root, "commit", "-qm", "base")


def results(folder):
    return {each["target"]: each for each in json.loads(folder.read("build/compare.json"))["targets"]}


@pytest.fixture
def project(folder):
    rules = {"compiler": COMPILER + OPTED_OUT, "models": MODELS + "[gate]\nrepro = false\n"}
    folder.write({"cc.sh": "echo a", **{f"rules/{name}.toml": text for name, text in rules.items()}})
    commit(folder.root)
    return folder


def test_a_refactor_passes_unless_the_tool_is_named(project):
    project.write({"cc.sh": "echo 'a'"})
    said = project.doit("compare", "base=HEAD")
    assert "compare:compiler skipped: the rule opts out, with compare = false in [gate]" in said
    assert results(project)["compiler"]["opted_out"] and results(project)["models"]["status"] == "passed"
    assert "first changed stage: compiler/link" in project.doit("compare:compiler", "base=HEAD", status=1)


def test_the_first_changed_stage_is_not_one_that_may_change(project):
    project.doit("lock:models")
    project.write({"cc.sh": "echo b"})
    assert "first changed stage: models/pack (" in project.doit("compare", "base=HEAD", status=1)
    assert "first changed stage is models/pack" in project.doit("check:models", status=1)


def test_the_bases_rule_speaks_for_a_target_that_has_gone(project):
    project.write({"rules/old.toml": COMPILER + OPTED_OUT})
    commit(project.root)
    (project.root / "rules/old.toml").rename(project.root / "rules/new.toml")
    project.doit("compare", "base=HEAD")
    assert results(project)["old"]["opted_out"] and results(project)["new"]["opted_out"]


def test_a_comparison_of_nothing_fails(project):
    project.write({"rules/models.toml": MODELS + OPTED_OUT})
    assert "every target was skipped" in project.doit("compare", "base=HEAD", status=1)


@pytest.mark.parametrize(
    "line, complaint", [("compar = false", "Did you mean 'compare'?"), ('compare = "no"', "true or false")]
)
def test_a_slip_is_an_error(chain, line, complaint):
    chain.write({"rules/t.toml": f"{CHAIN}[gate]\nrepro = false\n{line}"})
    chain.doit("build:t", "lock:t")
    for words in ["gate"], ["compare", "base=build"], ["compare:t", "base=build"]:
        assert complaint in chain.doit(*words, status=1)


def test_it_gets_a_lock_only_by_name_and_then_keeps_it_current(project):
    lock = project.root / "rules/compiler.lock"
    assert "lock:compiler skipped: the rule opts out" in project.doit("lock")
    assert not lock.exists()
    for task in "check", "gate":
        said = project.doit(task)
        assert "check:compiler skipped: the rule opts out" in said and "check:models passed" in said
    assert "is missing" in project.doit("check:compiler", status=1)
    project.doit("lock", "lock:compiler")
    project.write({"cc.sh": "echo 'a'"})
    project.doit("check", status=1)
    project.doit("lock", "check:compiler")


def test_a_slip_in_the_tools_rule_hides_no_difference(project):
    project.doit("lock:models")
    project.write({"cc.sh": "echo b", "rules/compiler.toml": COMPILER + "[gate]\nchek = false"})
    assert "the delivered bytes differ" in project.doit("check:models", status=1)
