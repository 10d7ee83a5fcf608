import os
import random
import shutil
import stat
import time
from pathlib import Path

import pytest

from ipubuild import BuildError
from ipubuild.core.store import lease, upkeep
from ipubuild.core.store.blob import digest_of
from ipubuild.core.store.blobs import MissingBlob
from ipubuild.core.store.disk import remove
from ipubuild.core.store.policy import DEFAULT_TEXT, load_policy
from ipubuild.core.store.records import Record, key_of
from ipubuild.core.store.store import Store
from ipubuild.core.store.upkeep import collect


def noise(seed, size=10_000):
    return random.Random(seed).randbytes(size)


def session(folder, policy=""):
    folder.write({"cache/policy.toml": policy})
    loaded = load_policy(folder.root)
    return Store(loaded.store, loaded.pools)


def add(store, pool, name, blob=None):
    manifest = {"name": name}
    record = Record(key_of(manifest), manifest, blob or store.blobs.put(noise(name)), name, 0, 1.5, 0)
    store.add(record, pool)
    return record


def is_whole(store, record, pool):
    return store.records.path(record.key, pool).exists() and store.blobs.is_sound(record.outputs)


def test_digests_are_of_plain_bytes_and_zstd_is_used_where_it_pays(folder):
    with session(folder) as store:
        for data, form in (bytes(3_000_000), ".zst"), (noise(0, 3_000_000), ""):
            blob = store.blobs.put(data)
            assert blob.digest == digest_of(data) and store.blobs.read(blob) == data
            assert store.blobs.path(blob.digest, form).exists()


def test_parts_are_stored_once_and_checked(folder):
    with session(folder) as store:
        parts = [store.blobs.put(data) for data in (b"head", noise(1), noise(2))]
        whole = store.blobs.join(parts)
        assert store.blobs.read(whole) == b"head" + noise(1) + noise(2)
        assert sum(path.stat().st_size for path in folder.blobs()) < 21_000
        store.blobs.path(parts[1].digest).write_bytes(noise(3))
        with pytest.raises(MissingBlob):
            store.blobs.read(whole)
        assert not store.blobs.has(whole)
        store.blobs.put(noise(1))
        assert store.blobs.is_sound(whole)


def test_flooding_the_candidate_pool_evicts_nothing_from_another(folder):
    policy = "pool.candidate.size = '100 kB'"
    with session(folder, policy) as store:
        kept = {pool: add(store, pool, pool) for pool in ("kernel", "expansion", "verdict", "program")}
        kept["package"] = add(
            store, "package", "p", store.blobs.join([store.blobs.put(noise(n)) for n in (1, 2)])
        )
        add(store, "candidate", "shares a blob", kept["kernel"].outputs)
    with session(folder, policy) as store:
        trials = [add(store, "candidate", f"trial {number}") for number in range(100)]
    with session(folder, policy) as store:
        assert all(is_whole(store, record, pool) for pool, record in kept.items())
        assert 0 < sum(is_whole(store, trial, "candidate") for trial in trials) < 10
        sizes = {pool.name: pool.size for pool in upkeep.statistics(store)[0]}
        assert sizes["candidate"] <= 100_000


def test_the_least_recently_used_loses_its_blob_before_its_record(folder):
    with session(folder) as store:
        records = [add(store, "program", name) for name in "abc"]
        for age, record in enumerate(records, 1):
            os.utime(store.records.path(record.key, "program"), (0, time.time() - age))
    with session(folder, "pool.program.size = '25 kB'") as store:
        store.records.use(records[2].key, "program")
    with session(folder) as store:
        assert [store.blobs.has(record.outputs) for record in records] == [True, False, True]
        assert store.records.find(records[1].key, "program") == records[1]


def add_to(store, kind, number, size=1000):
    """Adds a record, a blob or a scratch folder, used later than those with lower numbers."""
    if kind == "scratch":
        path = store.disk.folder(store.disk.root / "scratch" / str(number))
        (path / "state").write_bytes(bytes(size))
        store.count("scratch", size=size)
    else:
        is_inline = kind == "inline" or (kind == "mixed" and number % 4)
        blob = store.blobs.put(noise(number, size if is_inline else max(size, 5000)))
        path = store.records.path(add(store, "program", str(number), blob).key, "program")
    os.utime(path, (0, time.time() - 1000 + number))
    return path


def budgets(size):
    return f"pool.program.size = '{size} B'\npool.scratch.size = '{size} B'"


def used(store):
    return sum(pool.size for pool in upkeep.statistics(store)[0])


@pytest.mark.parametrize("kind", ["inline", "blob", "mixed", "scratch"])
def test_a_full_pool_is_trimmed_so_that_the_next_build_does_not_collect(folder, monkeypatch, kind):
    with session(folder, budgets(100_000)) as store:
        paths = [add_to(store, kind, number) for number in range(120)]
    monkeypatch.setattr(
        "ipubuild.core.store.store.collect_within_gate", lambda *_: pytest.fail("It collected.")
    )
    with session(folder, budgets(100_000)) as store:
        assert 85_000 < used(store) <= 90_000
        kept = [path.exists() for path in paths]
        assert kept == sorted(kept)
        add_to(store, kind, 120, size=4000)


@pytest.mark.parametrize("kind", ["inline", "blob", "mixed", "scratch"])
def test_a_pool_within_its_budget_loses_nothing_but_what_expired(folder, kind):
    with session(folder) as store:
        for number in range(10):
            add_to(store, kind, number)
        size = used(store)
        os.utime(add_to(store, kind, 10), (0, 0))
    with session(folder, budgets(size)) as store:
        assert collect(store)[0] == 1
        assert used(store) == size


@pytest.mark.parametrize("kind", ["blob", "scratch"])
@pytest.mark.parametrize("newest, left", [(95_000, 95_000), (105_000, 20_000)])
def test_the_newest_entry_stays_if_it_fits_and_else_pushes_nothing_out(folder, kind, newest, left):
    with session(folder, budgets(100_000)) as store:
        add_to(store, kind, 0, size=20_000)
        add_to(store, kind, 1, size=newest)
    with session(folder) as store:
        assert left <= used(store) < left + 1000


def test_entries_expire_but_verdicts_do_not(folder):
    with session(folder) as store:
        verdict = add(store, "verdict", "v")
        add(store, "program", "p")
    with session(folder) as store:
        for path in store.records.files():
            os.utime(path, (0, 0))
        assert collect(store)[0] == 1
        assert list(upkeep.records(store)) == [verdict] and len(folder.blobs()) == 1


def test_collection_spares_what_a_live_build_uses(folder):
    with session(folder) as store:
        record = add(store, "program", "p")
    with session(folder) as build:
        build.records.use(record.key, "program")
        unrecorded = build.blobs.put(noise(9))
        with session(folder, "pool.program.size = '0 B'") as other:
            collect(other)
        assert is_whole(build, record, "program") and build.blobs.is_sound(unrecorded)
    with session(folder, "pool.program.size = '0 B'") as store:
        collect(store)
    assert folder.blobs() == []


def test_verify_finds_and_drops_damage_and_nothing_else(folder):
    with session(folder) as store:
        sound, bad_blob, bad_record = (add(store, "program", name) for name in "abc")
        add(store, "package", "p", store.blobs.join([sound.outputs, bad_blob.outputs]))
        damaged = [store.records.path(bad_record.key, "program"), store.blobs.path(bad_blob.outputs.digest)]
        for path in damaged:
            path.write_bytes(path.read_bytes()[:-1] + b"?")
        assert upkeep.verify(store) == (8, [str(path.relative_to(folder.store)) for path in damaged])
        assert upkeep.verify(store) == (6, [])


def test_a_record_answers_only_to_its_own_key(folder):
    with session(folder) as store:
        first, second = add(store, "program", "a"), add(store, "program", "b")
        store.records.path(first.key, "program").replace(store.records.path(second.key, "program"))
        assert store.records.use(second.key, "program") is None


def test_a_shared_folder_stays_writable_by_its_group_whatever_the_umask(chain):
    chain.store.parent.mkdir(parents=True)
    chain.store.parent.chmod(0o2770)
    umask = os.umask(0o077)
    try:
        with session(chain):  # It keeps the locks from being swept.
            chain.build()
            modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in chain.store.rglob("*")}
    finally:
        os.umask(umask)
    assert modes == {(True, 0o2770), (False, 0o660)}


def test_the_shipped_policy_states_the_defaults():
    assert (Path(__file__).parents[2] / "cache/policy.toml").read_text().startswith(DEFAULT_TEXT)


@pytest.mark.parametrize(
    "policy, message",
    [
        ("pool.kernel.size = 5", 'Write it like "2 GB"'),
        ("pool.kernel.age = '3 GB'", 'Write it like "30 days"'),
        ("pool.kernel.sise = '1 GB'", "Did you mean 'size'"),
        ("pools = {}", "Did you mean 'pool'"),
        ("version = 2", "reads version 1"),
        ("store = ''", "store is empty"),
    ],
)
def test_a_bad_policy_gets_its_cause(folder, policy, message):
    with pytest.raises(BuildError, match=message):
        session(folder, policy)


def test_no_file_of_a_session_is_open_when_its_folder_is_removed(folder, monkeypatch):
    """NFS would keep such a file under another name, and so the folder too."""
    open_files = {}

    def noting(path):
        found = (Path(os.path.realpath(each)) for each in Path("/proc/self/fd").iterdir())
        open_files[path] = [each for each in found if each.is_relative_to(path)]
        remove(path)

    monkeypatch.setattr(lease, "remove", noting)
    with session(folder) as store:
        add(store, "program", "a")
    assert open_files[store.lease.folder] == []
    assert not store.lease.folder.exists()


def test_a_folder_that_another_build_makes_in_place_of_a_removed_one_stays(tmp_path, monkeypatch):
    def and_then_another(path, rmtree=shutil.rmtree, **options):
        rmtree(path, **options)
        (path / "theirs").mkdir(parents=True)

    (place := tmp_path / "place").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", and_then_another)
        remove(place)
    assert (place / "theirs").exists()
