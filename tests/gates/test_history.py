"""`history:T` and `bisect:T`."""

import json
import random

import pytest
from cards import Carded
from projects import Folder, git, shape, shell

from ipubuild.core.tasks.history.bisect import first_bad

A = "card/models/a.model"


def relocked(project, subject, **plan):
    project.plan(**plan)
    project.doit("lock:t", "accept=cycles")
    return project.commit(subject)


def history(project):
    return json.loads(project.read("build/t.history.json"))["commits"]


def test_history_has_a_row_for_each_commit_that_changed_the_lock(carded):
    first = relocked(carded, "Start")
    carded.commit("Nothing")
    git(carded.root, "checkout", "-qb", "topic")
    relocked(carded, "Try", cycles=3000)
    relocked(carded, "Try again", cycles=1500)
    git(carded.root, "checkout", "-q", "main")
    git(carded.root, "merge", "-q", "--no-ff", "-m", "Merge \x1b[31mé", "topic")
    good = carded.read("rules/t.lock")
    for text in "<<<<<<< HEAD\n", good.replace("1_500", "1_200"):
        carded.write({"rules/t.lock": text})
        carded.commit()
    carded.write({"src/plan": "if"})
    carded.card_runs()

    rows = carded.doit("history:t").splitlines()[2:-1]
    assert [row.split()[2:] for row in rows[:2]] == [
        ["0.999", "1,000", "0.999", "10,000", "the", "lock", "was", "added", "Start"],
        [
            "0.999",
            "1,500",
            "(+50.00%)",
            "0.999",
            "15,000",
            "(+50.00%)",
            "models/a.pkg",
            "and",
            "1",
            "more",
            "Merge",
            "[31mé",
        ],
    ]
    assert "unreadable" in rows[2] and "1,200 (-20.00%)" in rows[3] and "only figures" in rows[3]
    assert [each["figures"].get(A, {}).get("cycles") for each in history(carded)] == [1000, 1500, None, 1200]
    assert "+50.00%" in carded.doit("history:t", f"since={first}")
    assert [each["files"] for each in history(carded)] == [["models/a.pkg", "models/b.pkg"], [], []]
    assert "1,200 (-20.00%)" in carded.doit("history:t", "since=HEAD^")
    assert "No commit since HEAD" in carded.doit("history:t", "since=HEAD")
    assert "since=nope is no git revision" in carded.doit("history:t", "since=nope", status=1)
    assert not carded.card_runs()


def test_history_needs_a_repository(chain):
    assert "history reads the commits of a git repository" in chain.doit("history:t", status=1)


def test_both_work_in_a_folder_of_a_repository(tmp_path):
    project = Carded(tmp_path / "top/a b", tmp_path / "runs")
    (project.root / ".git").rename(tmp_path / "top/.git")
    good, bad = relocked(project, "Start"), relocked(project, "Slow", cycles=2000)
    project.doit("history:t")
    assert [each["figures"][A]["cycles"] for each in history(project)] == [1000, 2000]
    assert project.doit("bisect:t", f"good={good}", "figure=cycles").endswith(f"\n{bad}\n")


def test_200_commits_take_eight_trials_wherever_the_fault_is():
    for culprit in range(1, 202):
        tried = []
        found = first_bad(201, lambda index, at=culprit, tried=tried: tried.append(index) or index >= at)
        assert found == (culprit if culprit <= 200 else None, []) and len(tried) <= 8


def test_a_skipped_commit_is_never_blamed_or_cleared():
    rng = random.Random(0)
    for _ in range(300):
        culprit, broken = rng.randrange(1, 31), set(rng.sample(range(1, 30), rng.randrange(20)))
        answers = [None if index in broken else index >= culprit for index in range(30)]
        first, suspects = first_bad(30, answers.__getitem__)
        assert first == (answers.index(True) if True in answers else None)
        assert set(suspects) <= broken and culprit in (*suspects, first or 30)


def test_bisect_finds_a_slowdown_and_a_teammate_runs_nothing(carded, tmp_path):
    (remote := tmp_path / "remote").mkdir()
    commits = []
    for index, cycles in enumerate([1000, 1005, 1005, 1005, None, 1005, 1200, 1200, 1300]):
        carded.plan(cycles, comment=index) if cycles else carded.write({"src/plan": "if"})
        commits.append(carded.commit(f"Step {index}"))
    carded.write({"src/plan": "work in progress", "untracked": ""})
    words = "bisect:t", f"good={commits[0]}", "figure=cycles"

    def sources(project):
        return {
            name: each
            for name, each in shape(project.root).items()
            if not name.startswith(("cache", ".doit", "__"))
        }

    before, said = sources(carded), carded.doit(*words, IPUBUILD_REMOTE=str(remote))
    assert sources(carded) == before
    assert said.endswith(f"\n{commits[6]}\n") and f"cycles of {A}: 1,000 -> 1,200" in said
    assert f"skipped {commits[4][:10]} Step 4\n        it does not build: compiler/make: " in said
    assert carded.card_runs() == 2 * len({1000, 1005, 1200})

    git(tmp_path, "clone", "-q", carded.root, "clone")
    said = Folder(tmp_path / "clone").doit(*words, IPUBUILD_REMOTE=str(remote))
    assert said.endswith(f"\n{commits[6]}\n") and not carded.card_runs()
    assert "Stages run: 1." in said  # A failure to compile is not kept.


def test_changed_bytes_need_no_card_and_a_merge_stands_for_its_branch(carded):
    good = carded.commit()
    git(carded.root, "checkout", "-qb", "topic")
    carded.plan(cycles=999)
    for _ in range(4):
        carded.commit()
    git(carded.root, "checkout", "-q", "main")
    carded.commit()
    git(carded.root, "merge", "-q", "--no-ff", "-m", "Merge", "topic")
    merge = git(carded.root, "rev-parse", "HEAD")
    carded.commit()
    said = carded.doit("bisect:t", f"good={good}")
    assert (
        said.endswith(f"  changed: models/a.pkg, models/b.pkg\n{merge}") and carded.card_runs() == 2
    )  # For the commit with equal bytes.
    assert "No commit since" in carded.doit("bisect:t", f"good={good}", "figure=cycles", status=1)


def test_a_verdict_that_fails_on_equal_bytes_is_found_and_doubt_is_told(carded):
    good, rule = carded.commit(), carded.read("rules/t.toml")
    carded.write({"rules/t.toml": "[stage"})
    broken = carded.commit()
    carded.write({"rules/t.toml": rule.replace("-q wrong", "-q 10000")})
    bad = carded.commit()
    said = carded.doit("bisect:t", f"good={good}")
    doubt = f"The cause may be in the skipped commits just before it: {broken[:10]}."
    assert said.endswith(f"failed: t/card/models/b.model\n{doubt}\n{bad}\n")


def test_a_figure_of_a_failed_verdict_counts(carded):
    good = carded.commit()
    carded.plan(cosine=0.5, word="wrong")
    bad = carded.commit()
    assert carded.doit("bisect:t", f"good={good}", "figure=cosine").endswith(f"\n{bad}\n")


@pytest.mark.parametrize(
    "words, complaint",
    [
        ([], "good=REVISION"),
        (["good=nope"], "good=nope is no git revision"),
        (["good=HEAD"], "must be a commit before HEAD"),
        (["good=HEAD^", "figure=cycle"], "Did you mean 'cycles'?"),
        (["good=HEAD^"], "The good commit cannot be built"),
    ],
)
def test_bisect_names_what_is_wrong(carded, words, complaint):
    carded.write({"src/plan": "if"})
    carded.commit()
    carded.plan()
    carded.commit()
    assert complaint in carded.doit("bisect:t", *words, status=1)


def test_a_renamed_stage_is_followed_and_a_new_model_is_named(carded):
    good = carded.commit()
    carded.write({"rules/t.toml": carded.read("rules/t.toml").replace("stage.card", "stage.device")})
    carded.commit()
    carded.plan(cycles=2000)
    bad = carded.commit()
    assert carded.doit("bisect:t", f"good={good}", "figure=cycles").endswith(f"\n{bad}\n")
    carded.write({"models/c.model": "7"})
    carded.commit()
    said = carded.doit("bisect:t", f"good={bad}", "figure=cycles", status=1)
    assert "give no cycles at the good commit, and were left out: device/models/c.model" in said


def test_a_failure_from_before_is_not_blamed_on_its_new_name(carded):
    carded.plan(word="wrong")
    good = carded.commit()
    carded.write({"rules/t.toml": carded.read("rules/t.toml").replace("stage.card", "stage.device")})
    carded.commit()
    said = carded.doit("bisect:t", f"good={good}", status=1)
    assert "No commit since" in said and "fail at the good commit already" in said


def test_a_busy_card_at_the_good_commit_stops_only_a_search_that_needs_it(carded):
    rule = carded.read("rules/t.toml")
    carded.write(
        {"rules/t.toml": rule.replace("! grep -q wrong", "! grep -q =10000 {stem}.pkg || exit 75; true")}
    )
    good = carded.commit()
    carded.plan(cycles=2000)
    bad = carded.commit()
    assert carded.doit("bisect:t", f"good={good}").endswith(f"\n{bad}\n") and not carded.card_runs()
    said = carded.doit("bisect:t", f"good={good}", "figure=cycles", status=1)
    assert "A verdict of the good commit could not be had" in said and "status 75" in said


def test_only_the_verdicts_that_give_the_figure_run(carded, tmp_path):
    soak = shell("soak", f"touch {tmp_path}/soaked", needs=["package"], pool="verdict")
    size = shell(
        "size",
        "echo size=$(cat models/*.pkg | wc -c) | tee n",
        needs=["package"],
        outputs=["n"],
        figures=["size"],
    )
    rule = carded.read("rules/t.toml").replace("[figures]", '[figures]\nsize.better = "lower"')
    carded.write({"rules/t.toml": rule + soak + size})
    good = carded.commit()
    carded.plan(cycles=20000)
    bad = carded.commit()
    for figure, runs in ("size", 0), ("cycles", 4):
        assert carded.doit("bisect:t", f"good={good}", f"figure={figure}").endswith(f"\n{bad}\n")
        assert carded.card_runs() == runs and not (tmp_path / "soaked").exists()
