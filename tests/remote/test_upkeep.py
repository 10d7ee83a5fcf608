import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ipubuild.core.errors import BuildError
from ipubuild.core.store.remote import upkeep
from ipubuild.core.store.remote.folder import FolderBackend
from ipubuild.core.store.remote.objects import CHUNK_SIZE
from ipubuild.core.tasks.cache import sharing

DAY = 86400


def age(paths, seconds):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


def test_a_prune_empties_any_remote_but_for_its_verdicts(any_remote, clone, noise):
    keeper = clone()
    big, verdict = keeper.share("big", noise(CHUNK_SIZE + 1)), keeper.share("v", noise(5000), passed=True)
    assert "Results removed: 0" in keeper.task(sharing.prune, size="1 GB", age="1 day")
    assert "Objects checked: 7. Damaged: 0" in keeper.task(sharing.verify)
    assert "Results removed: 1. Freed 4.2 MB" in keeper.task(sharing.prune, size="1kB")
    assert "Objects checked: 3. Damaged: 0" in keeper.task(sharing.verify)
    assert clone().take(big) is None
    assert clone().take(verdict)


@pytest.mark.parametrize("limit", [{"size": "250kB"}, {"age": "30days"}])
def test_a_prune_takes_the_oldest_and_spares_what_the_rest_share(shared, clone, noise, limit):
    keeper, common, own = clone(), noise(100_000), noise(100_000)
    old = keeper.share("old", common, noise(100_000))
    age(shared.glob("*/*"), 40 * DAY)
    new = keeper.share("new", common, own)
    keeper.task(sharing.prune, **limit)
    assert clone().take(old) is None
    assert clone().take(new) == common + own
    assert sum(path.stat().st_size for path in shared.glob("*/*")) < 202_000


def test_a_prune_spares_uploads_in_progress_and_other_people_s_files(shared, clone):
    clone().build()
    fresh, foreign = shared / "chunks" / ("a" * 64), shared / "chunks/README"
    strays = [shared / "chunks" / ("b" * 64), shared / "unfinished" / ("c" * 16)]
    for path in fresh, foreign, *strays:
        path.write_text("x")
    age([foreign, *strays], DAY)
    clone().task(sharing.prune, size="1GB")
    assert [path.exists() for path in (fresh, foreign, *strays)] == [True, True, False, False]


@pytest.mark.parametrize("lands", ["before the sweep", "after the prune"])
def test_an_upload_that_counted_on_a_pruned_chunk_leaves_no_bare_record(
    shared, clone, noise, monkeypatch, lands
):
    data, pruner, put, delete = noise(5000), clone(), FolderBackend.put, upkeep._delete
    clone().share("old", data)

    def prune_first(*arguments):
        monkeypatch.setattr(FolderBackend, "put", put)
        pruner.task(sharing.prune, size="0B")
        put(*arguments)

    def upload_first(*arguments):
        monkeypatch.setattr(upkeep, "_delete", delete)
        clone().share("new", data)
        delete(*arguments)

    if lands == "after the prune":
        monkeypatch.setattr(FolderBackend, "put", prune_first)
        assert clone().take(clone().share("new", data)) == data
    else:
        monkeypatch.setattr(upkeep, "_delete", upload_first)
        pruner.task(sharing.prune, size="0B")
    assert "Damaged: 0" in pruner.task(sharing.verify)


@pytest.mark.parametrize("harm", ["chunk", "record", "no chunk", "list", "order"])
def test_verify_finds_and_removes_damage_so_that_a_push_mends_it(shared, clone, noise, harm):
    author, parts = clone(), (noise(5000), noise(5000))
    record = author.share("joined", *parts)
    path = min(
        shared.glob({"record": "results/*", "list": "lists/*", "order": "lists/*"}.get(harm, "chunks/*"))
    )
    if harm == "no chunk":
        path.unlink()
    elif harm == "order":
        path.write_text("[[{1}],[{0}]]".format(*path.read_text()[2:-2].split("],[")))
    else:
        path.write_bytes(path.read_bytes()[:-9])
    before = set(shared.glob("*/*"))
    with pytest.raises(BuildError, match="They were left"):
        clone().remote('mode = "read-only"').task(sharing.verify)
    assert set(shared.glob("*/*")) == before
    with pytest.raises(BuildError, match="They were removed"):
        author.task(sharing.verify)
    assert "Damaged: 0" in author.task(sharing.verify)
    author.task(sharing.push)
    assert clone().take(record) == b"".join(parts)


@pytest.mark.parametrize("variables, message", [({}, "Say how much"), ({"size": "big"}, "50GB")])
def test_a_prune_needs_a_limit(shared, clone, variables, message):
    with pytest.raises(BuildError, match=message):
        clone().task(sharing.prune, **variables)


def test_a_crowd_of_which_some_are_killed_leaves_a_clean_remote():
    script = Path(__file__).parents[2] / "ci/team.py"
    command = [sys.executable, script, "crowd", "--rounds=1", "--remotes=folder"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
