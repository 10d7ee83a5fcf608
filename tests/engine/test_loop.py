"""What each policy lets the loop do."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from ipubuild import BuildError, command
from ipubuild.core.engine.policy import BUILD, PULL, REPORT, TRIALS


def shell(name, script, needs=(), **settings):
    return command(name, ["sh", "-c", f"{script} >{name}"], needs=needs, outputs=[name], **settings)


MADE = shell("made", "seq 3000")
JUDGED = shell("judged", "true", [MADE], pool="verdict")
SHIPPED = shell("shipped", "cat made", [MADE, JUDGED])


@pytest.mark.parametrize(
    "policy, left", [(BUILD, []), (REPORT, [JUDGED, SHIPPED]), (PULL, [MADE, JUDGED, SHIPPED])]
)
def test_a_policy_leaves_what_it_may_not_run_and_takes_any_hit(folder, policy, left):
    with folder.open() as context:
        assert context.engine.settle(SHIPPED, policy) == left
        assert context.engine.settle(SHIPPED) == []
    with folder.open() as context:
        assert context.engine.settle(SHIPPED, policy) == []


def test_only_trials_go_on_after_a_failure(folder):
    stages = [shell("bad", "false"), shell("good", "true")]
    with folder.open(jobs=1) as context:
        with pytest.raises(BuildError, match=r"^bad: "):
            context.engine.settle(stages)
        assert not context.engine.results()
        assert context.engine.settle(stages, TRIALS) == stages[:1]


def test_threads_that_miss_one_blob_together_have_it_made_once(folder, tmp_path):
    counted = shell("counted", f"echo >>{tmp_path}/runs; seq 3000")
    readers = [shell(f"reader{index}", "cat counted", [counted]) for index in range(12)]
    with folder.open() as context:
        context.engine.settle(counted)
    shutil.rmtree(folder.store / "blobs")
    with folder.open(jobs=4) as context, ThreadPoolExecutor(4) as threads:
        assert (
            list(threads.map(context.engine.settle, [readers, readers[::-1], readers[6:], readers]))
            == [[]] * 4
        )
        assert [done.outcome for done in context.engine.results().values()] == ["ran"] * 13
    assert (tmp_path / "runs").read_text() == "\n\n"


@pytest.mark.parametrize("policy, runs", [(REPORT, 1), (BUILD, 2)])
def test_a_withdrawn_verdict_runs_again_only_if_it_was_asked_for(folder, tmp_path, policy, runs):
    varying = shell("varying", "head -c 9000 /dev/urandom")
    judged = shell("judged", f"echo >>{tmp_path}/runs; cat varying", [varying], pool="verdict")
    shipped = shell("shipped", "true", [judged])
    with folder.open() as context:
        context.engine.settle(shipped)
    shutil.rmtree(folder.store / "blobs")
    with folder.open() as context:
        assert context.engine.settle(shipped, policy) == []
        context.engine.settle(shell("reader", "cat varying", [varying]), policy)
        assert context.engine.withdrawals() == 1
        context.engine.settle_withdrawn()
    assert (tmp_path / "runs").read_text() == "\n" * runs
