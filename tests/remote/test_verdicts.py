import json
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import time_machine
from projects import shell

from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.cache import entries, sharing

CARD = shell("test", "exit $(cat OUTSIDE)", pool="verdict", trace=False)  # The file stands for a card.


@pytest.fixture
def card(outside):
    """Runs the test, or finds its verdict, while the card answers with this status."""
    file, make = outside

    def judge(status, project=None, *policy, **options):
        file.write_text(str(status))
        project = project or make(CARD).remote(*policy)
        with suppress(BuildError):
            project.build(**options)
        return project

    return judge


def verdict(project):
    row = project.rows["test"]
    return row["outcome"], row.get("passed"), row.get("flaky", False)


@pytest.mark.parametrize("status", [75, 124, 126, 127, 129, 137, 255])
def test_these_statuses_are_no_verdict(shared, card, status):
    first = card(status)
    assert "which is no verdict" in first.reason("test")
    assert verdict(card(0)) == ("ran", True, False)


@pytest.mark.parametrize("status", [1, 74, 125, 128])
def test_the_others_are_failures(shared, card, status):
    card(status)
    assert verdict(card(0)) == ("remote", False, False)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("older", [0, 1])
@pytest.mark.parametrize("order", [1, -1])
def test_a_pass_that_did_not_know_of_a_failure_loses_in_whichever_order_they_come(
    any_remote, card, sign_as, signed, older, order
):
    keys = [sign_as(name).partition("[")[2][:-1] for name in "ab"]
    trust = f"trusted_keys = [{', '.join(keys)}]" if signed else ""
    made = [
        (name, card(status, None, trust, remote=False)) for name, status in [("a", older), ("b", 1 - older)]
    ]
    for name, project in made[::order]:
        sign_as(name if signed else None)
        project.task(sharing.push)
    assert verdict(card(75, None, trust)) == ("remote", False, True)
    card(0, None, trust, always=True)
    for name, project in made:
        sign_as(name if signed else None)
        project.task(sharing.push)
    assert verdict(card(75, None, trust)) == ("remote", True, True)


def test_a_pass_from_a_clock_that_is_ahead_falls_to_a_failure(any_remote, card):
    with time_machine.travel(time.time() + 86400):
        card(0)
    assert "1 sent" in card(1, remote=False).task(sharing.push)
    assert verdict(card(75)) == ("remote", False, True)


@pytest.mark.parametrize("is_pushed_again", [False, True])
def test_a_pass_overrules_one_failure_and_not_another(any_remote, card, is_pushed_again):
    first, second = card(1), card(1, remote=False)
    mender = card(75)
    second.task(sharing.push)
    if is_pushed_again:
        first.task(sharing.push)
    card(0, mender, always=True, remote=False)
    assert "1 superseded" in mender.task(sharing.push)
    assert verdict(card(75)) == ("remote", False, True)
    card(0, mender, always=True)
    assert verdict(card(75, second)) == ("remote", True, True)


@pytest.mark.parametrize("task", ["gate", "validate:t", "check_it"])
def test_a_warm_store_takes_the_newer_verdict(any_remote, card, task):
    first, warm = card(0), card(75)
    ordinary = "def task_check_it():\n    return {'actions': None, 'task_dep': ['validate:t']}\n"
    warm.write({"dodo.py": warm.read("dodo.py") + ordinary})
    card(1, first, always=True)
    assert "flaky" not in warm.doit("build:t")
    assert "It is flaky: the same inputs passed at" in warm.doit(task, status=1)
    card(0, first, always=True)
    assert verdict(card(75, warm)) == ("remote", True, True)  # A build that would fail asks too.


def test_a_pull_takes_it_and_an_older_one_does_not_replace_ours(shared, card):
    first, warm = card(0), card(75)
    card(1, first, always=True, remote=False)
    first.doit("validate:t", status=1)  # It finds the older pass, and sends its own failure.
    warm.task(sharing.pull)
    assert verdict(card(75, warm, remote=False)) == ("local", False, True)


def test_a_verdict_from_a_clock_that_is_ahead_can_be_overturned(shared, card):
    with time_machine.travel(time.time() + 86400):
        card(1)
    card(0, always=True)
    assert verdict(card(75)) == ("remote", True, True)


def test_a_revoked_verdict_is_judged_again_and_is_not_flaky(any_remote, card):
    first, warm = card(1), card(75)
    first.task(entries.revoke, entry="t/test")
    assert verdict(card(0, warm)) == ("ran", True, False)
    assert verdict(card(75)) == ("remote", True, False)


def test_a_gate_says_that_it_could_not_ask_and_what_is_flaky(mock, card):
    project = card(0, card(1), always=True)
    mock.fail("403")
    assert "could not be asked for a newer verdict: it answered 403" in project.doit("validate:t")
    project.doit("gate")
    summaries = json.dumps(json.loads(project.read("build/gate.json")))
    assert "an earlier verdict stands; t/test is flaky; the remote could not be asked" in summaries
    assert "could not" not in project.doit("validate:t", IPUBUILD_REMOTE="off")


@pytest.mark.parametrize("value", [None, ""])
def test_a_failure_without_its_secret_is_no_verdict(any_remote, outside, monkeypatch, value):
    rule, (_, make) = shell("test", 'test "$LICENCE"', pool="verdict", secrets=["LICENCE"]), outside
    if value is not None:
        monkeypatch.setenv("LICENCE", value)
    with pytest.raises(BuildError, match="its secret LICENCE is not set, which is no verdict"):
        make(rule).build()
    monkeypatch.setenv("LICENCE", "given")
    assert make(rule).build() == {"test"}


@pytest.mark.parametrize(
    "script, pool, said",
    [
        ("head -c 50000000 /dev/zero >x 2>&- || { rm x; exit 1; }", "verdict", "was full"),
        ("head -c 50000000 /dev/zero >o 2>&-; true", "program", "was full"),
        ("head -c 1 /dev/zero >/dev/full", "verdict", "'No space left on device', which is no verdict"),
    ],
)
def test_nothing_is_kept_from_a_full_disk(shared, outside, tmp_path, script, pool, said):
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    project = outside[1](shell("test", script, pool=pool, outputs=["o"] * (pool == "program")))
    project.write({"cache/policy.toml": f"work = '{tmp_path}/small'"})
    size = "1g" if "/dev/full" in script else "30m"
    line = f"mkdir ../small; mount -t tmpfs -o size={size} t ../small && {sys.executable} -m doit build:t"
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", line], cwd=project.root, capture_output=True, text=True
    )
    assert done.returncode and said in done.stderr
    assert not list(shared.glob("results/*")) and not list(project.store.glob("records/*/*"))


@pytest.mark.parametrize("who", ["revoker", "card"])
def test_a_revocation_covers_only_the_failures_that_it_knew_of(shared, card, who):
    first = card(1)
    with time_machine.travel(time.time() + 86400 * (who == "revoker")):
        first.task(entries.revoke, entry="t/test")
    card(0)
    with time_machine.travel(time.time() - 86400 * (who == "card")):
        offline = card(1, remote=False)
    offline.task(sharing.push)
    assert verdict(card(75)) == ("remote", False, True)


def test_revoking_a_stage_clears_a_pass_and_a_failure_that_read_other_files(shared, clone):
    rule = shell("test", "[ $LICENCE = good ] || ! cat /etc/os-release", pool="verdict", secrets=["LICENCE"])
    (project := clone()).write({"rules/t.toml": rule})
    project.doit("build:t", status=1, LICENCE="bad")
    project.doit("-a", "build:t", LICENCE="good")
    assert project.doit("cache:revoke", "entry=t/test").count("Revoked every result") == 2
    project.doit("build:t", LICENCE="good")
    assert verdict(project) == ("ran", True, False)


def test_a_suite_that_provokes_a_full_disk_can_still_fail(shared, outside):
    (project := outside[1](shell("test", "/bin/echo >/dev/full; seq 9; false", pool="verdict"))).doit(
        "build:t", status=1
    )
    assert verdict(project) == ("ran", False, False)
