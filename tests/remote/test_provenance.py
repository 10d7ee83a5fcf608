"""`cache:show` and `explain:T against=team`."""

import os
import re
import sys

import pytest
from projects import install, shell

from ipubuild.core.declare.stage import Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError
from ipubuild.core.git import git
from ipubuild.core.tasks import explain
from ipubuild.core.tasks.cache import entries, sharing

HOST = os.uname().nodename


@pytest.fixture(autouse=True)
def _as_zoe(monkeypatch):
    monkeypatch.setenv("LOGNAME", "zoë")


def commit(project):
    git(project.root, "init", "-q")
    git(project.root, "add", "-A")
    git(project.root, "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-qm", "First")
    return git(project.root, "rev-parse", "HEAD").strip()


def test_a_stage_a_key_and_a_file_all_lead_to_who_made_it(shared, clone):
    author, teammate = clone(), clone()
    head = commit(author)
    author.build()
    key = author.rows["twice"]["key"]
    shown = [teammate.task(entries.show, entry=entry) for entry in ("t/twice", key, key[:8])]
    teammate.build()
    here = teammate.task(entries.show, entry="build/t/out")
    assert '  command: ["sh"' in here and "  command: #" in shown[0]
    shown = [re.sub("  command: .*", "", text) for text in (*shown, here)]
    assert len(set(shown)) == 1
    assert f"UTC by zoë on {HOST}, at commit {head} (clean)" in shown[0]
    assert key in shown[0] and "\n  file upper: #" in shown[0] and "\n  out: 17,788 bytes" in shown[0]


@pytest.mark.parametrize(
    "changed, state",
    [("in.txt", "dirty"), ("new.h", "dirty"), ("build/x", "clean"), ("a/__pycache__/b.pyc", "clean")],
)
def test_only_people_s_changes_make_a_tree_dirty(clone, changed, state):
    project = clone()
    commit(project)
    project.write({changed: "x"})
    project.doit("build:t")
    project.doit("-a", "build:t")
    assert f"({state})" in project.task(entries.show, entry="t/upper")


def test_the_policy_can_leave_out_the_name_and_the_host(shared, clone):
    author = clone()
    author.build(remote=False)
    author.write({"cache/policy.toml": "anonymous = true", "in.txt": "b"})
    author.build()
    author.task(sharing.push)
    author.task(entries.revoke, entry="a" * 64)
    for project, entry in (author, "t/upper"), (clone(), "t/upper"), (clone(), "a" * 64):
        said = project.task(entries.show, entry=entry)
        assert "UTC" in said and " by " not in said and " on " not in said


def test_a_file_leads_to_the_stage_that_delivered_it(clone):
    project = clone()
    rule = shell("first", "echo same >a", outputs=["a"]) + shell(
        "copy", "cp a b", needs=["first"], outputs=["b"]
    )
    project.write({"rules/t.toml": rule + shell("twin", "echo same >c", outputs=["c"])})
    project.build()
    for file, stage in ("b", "t/copy"), ("c", "t/twin"):
        said = project.task(entries.show, entry=f"build/t/{file}")
        assert [line.split()[1] for line in said.splitlines() if line.startswith("stage")] == [stage]


def against_team(project, target="t"):
    return project.task(explain.run, about=target, against="team")


def test_a_miss_is_traced_to_a_file_or_a_tool(any_remote, clone):
    def project(text, kit="1", **settings):
        made = clone(text)
        rule = shell(
            "s", "cat in.txt >o", **{"inputs": ["in.txt"], "outputs": ["o"], "tools": ["kit"]} | settings
        )
        made.write({"rules/t.toml": rule, "kit/version": kit})
        return made

    assert "the team has no result for this stage" in against_team(project("a"))
    (older := project("a", "0")).build(remote=False)
    project("a").build()
    older.task(sharing.push)  # It is sent later, and is not the latest.
    assert against_team(project("b")).splitlines()[1].endswith(f"on {HOST}) to here: file changed: in.txt")
    assert "to here: tool changed: kit" in against_team(project("a", "2"))
    assert "to here" not in against_team(project("a"))
    project("a").task(entries.revoke, entry="t/s")
    assert "was revoked" in against_team(project("b"))


def test_a_miss_is_traced_to_an_option_a_library_or_python(shared, clone, tmp_path, monkeypatch):
    def project(level=1, version="1.0"):
        install(tmp_path / version, "helper", version, "X = 1")
        monkeypatch.syspath_prepend(tmp_path / version)
        monkeypatch.setattr(sys, "path", [path for path in sys.path if "1.0" not in path or version == "1.0"])
        code = "import os\ndef run(level: int) -> bool:\n"
        code += "    return os.path.exists(os.path.dirname(__file__) + '/x')"
        (made := clone()).write({"work.py": code})
        return made, Target("w", {"o": Stage("w/s", "work:run", {"level": level}, libraries=["helper"])})

    author, target = project()
    author.build(target)
    assert against_team(*project(level=2)).splitlines()[1].endswith("to here: option changed: level (1 -> 2)")
    probing, target = project()
    probing.write({"x": ""})
    assert "to here: project changed: x" in against_team(probing, target)
    assert "to here: library changed: helper (1.0 #" in against_team(*project(version="2.0"))
    monkeypatch.setattr("ipubuild.core.key.resolver.PYTHON", "3.99")
    assert "-> 3.99; library changed" in against_team(*project(version="2.0"))


def test_a_stage_that_is_not_shared_says_so(shared, clone):
    (project := clone()).write({"rules/t.toml": shell("s", "echo >o", outputs=["o"], shared=False)})
    assert "it is not shared, as `shared` is false" in against_team(project)


def test_it_fails_if_the_team_cannot_be_asked(mock, clone, monkeypatch):
    with pytest.raises(BuildError, match="Write against=team"):
        clone().task(explain.run, about="t", against="them")
    mock.fail("403")
    with pytest.raises(BuildError, match="Cannot use the remote"):
        against_team(clone())
    monkeypatch.delenv("IPUBUILD_REMOTE")
    with pytest.raises(BuildError, match="There is no remote"):
        against_team(clone())
