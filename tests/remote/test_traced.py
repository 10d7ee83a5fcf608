"""Traced commands are shared with no `tools`, and only with those who would read the same."""

import os

import pytest
from projects import shell

from ipubuild import BuildError
from ipubuild.core.store import leads
from ipubuild.core.tasks import explain
from ipubuild.core.tasks.cache import sharing

READ = shell("s", "cat in.txt OUTSIDE >o", inputs=["in.txt"], outputs=["o"])


def test_a_teammate_runs_nothing_until_an_outside_file_differs(any_remote, outside, monkeypatch, tmp_path):
    file, make = outside
    assert make(READ).build() == {"s"}
    monkeypatch.setenv("HOME", str(tmp_path / "other home"))
    assert not (second := make(READ)).build()
    assert second.read("build/t/o") == "abad"
    file.write_text("good")
    assert f"outside changed: {file}" in make(READ).task(explain.run, "t", against="team")
    assert (third := make(READ)).build() == {"s"}
    assert third.read("build/t/o") == "agood"
    assert not second.build()


@pytest.mark.parametrize("is_signed", [False, True])
def test_the_team_s_lead_keeps_the_recent_read_sets_of_all(shared, outside, sign_as, monkeypatch, is_signed):
    monkeypatch.setattr(leads, "MOST", 3)
    file, make = outside
    rule = shell("s", "cat OUTSIDE$(cat in.txt) >o", inputs=["in.txt"], outputs=["o"], trace=True)
    trust = sign_as("ci") if is_signed else ""

    def ran(which):
        project = make(rule).remote(trust)
        project.write({"in.txt": which})
        return bool(project.build())

    for which in "1234":
        file.with_name(f"outside{which}").write_text(which)
    assert [ran(which) for which in "1234" + "432" + "1"] == [True] * 4 + [False] * 3 + [True]


def test_push_and_pull_carry_the_lead(shared, outside, monkeypatch):
    _, make = outside
    with monkeypatch.context() as patch:
        patch.setenv("IPUBUILD_REMOTE", "off")
        (first := make(READ)).build()
    first.task(sharing.push)
    (second := make(READ)).task(sharing.pull)
    monkeypatch.setenv("IPUBUILD_REMOTE", "off")
    assert not second.build()


def test_without_a_tracer_nothing_is_shared_and_the_team_s_results_still_count(shared, outside):
    file, make = outside
    first = make(READ)
    assert "The tracer cannot run here" in first.restricted("seccomp", "build:t")
    first.task(sharing.push)
    assert not list(shared.glob("results/*"))
    assert make(READ).build() == {"s"}
    assert "1 fetched" in first.restricted("seccomp", "build:t")
    file.write_text("good")
    assert "1 ran" in first.restricted("seccomp", "build:t")


def test_a_prune_keeps_the_lead_to_a_verdict(shared, outside):
    _, make = outside
    rule = shell("s", "cat OUTSIDE", pool="verdict")
    (first := make(rule)).build()
    first.task(sharing.prune, size="0B")
    assert not make(rule).build()


@pytest.mark.parametrize("tools, runs", [("~/sdk", set()), ("~/sdk/bin", {"s"})])
def test_what_lies_under_tools_may_be_installed_anywhere(shared, clone, tmp_path, monkeypatch, tools, runs):
    rule = f'[stage.s]\nrun = ["tool"]\noutputs = ["o"]\ntrace = true\ntools = ["{tools}"]'
    path = os.environ["PATH"]
    for user, expected in ("ann", {"s"}), ("bo", runs):
        (sdk := tmp_path / user / "sdk").joinpath("bin").mkdir(parents=True)
        (sdk / "data").write_text("1")
        (sdk / "bin/tool").write_text('#!/bin/sh\ncat "$(realpath "${0%/*}")/../data" >o')
        (sdk / "bin/tool").chmod(0o755)
        monkeypatch.setenv("HOME", str(sdk.parent))
        monkeypatch.setenv("PATH", f"{sdk}/bin:{path}")
        (project := clone()).write({"rules/t.toml": rule})
        assert project.build() == expected


def test_the_newest_verdict_wins_although_it_read_other_files(shared, outside):
    file, make = outside
    script = "if grep -q . /proc/PID/comm; then exit 0; else cat OUTSIDE; exit 1; fi"
    with os.popen("echo $$; exec sleep 99") as device:
        pid = int(device.readline())
        rule = shell("s", script.replace("PID", str(pid)), pool="verdict", trace=True)
        first, second = make(rule), make(rule)
        try:
            first.doit("validate:t")
        finally:
            os.kill(pid, 15)
    second.doit("-a", "validate:t", status=1)
    first.task(sharing.push)  # The older read set now comes first in the lead.
    assert "FAILED" in first.doit("validate:t", status=1)
    with pytest.raises(BuildError, match="FAILED"):
        first.build()
    assert file.read_text() in first.doit("log:t")


def test_a_revoked_result_is_made_again(shared, outside):
    _, make = outside
    (first := make(READ)).build()
    first.doit("cache:revoke", "entry=t/s")
    assert make(READ).build() == {"s"}
    assert not first.build()
