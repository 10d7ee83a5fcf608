"""A release's store and remote open whole. A changed key may miss, so no test here asks for a cache hit."""

import re
import shutil

import pytest
import zstandard
from release import stored
from release.checkout import DETERMINISTIC, REMOTE, STORE

WRITING = {"IPUBUILD_REMOTE_MODE": "read-write"}


@pytest.fixture
def with_store(release, project):
    project.unpack(release / "store.tar.gz")
    return project


@pytest.fixture
def with_remote(release, project, monkeypatch):
    monkeypatch.delenv("IPUBUILD_REMOTE")
    project.unpack(release / "remote.tar.gz")
    return project


def files(top, *folders):
    return {path for folder in folders for path in (top / "v1" / folder).rglob("*") if path.is_file()}


def build_and_compare(project, facts, **environment):
    project.doit("build:approved", *(f"build:{name}" for name in DETERMINISTIC), **environment)
    assert {name: project.delivered(name) for name in DETERMINISTIC} == facts["delivered"]
    assert "it lacks pickle" in project.doit("build:rejected", status=1, **environment)


def test_the_policy_means_the_same(facts, with_remote):
    now = stored.policy(with_remote.path)
    assert {name: now.get(name) for name in facts["policy"]} == facts["policy"]


def test_the_frozen_caches_hold_every_kind_of_thing(facts, with_store, with_remote):
    assert {path.suffix for path in files(with_store.path / STORE, "blobs")} == {"", ".zst", ".parts"}
    assert any(name.startswith("expansion/") for name in facts["store"])
    assert files(with_remote.path / REMOTE, "lists")
    for records in facts["store"].values(), facts["remote"].values():
        kinds = {output.split()[0] for record in records for output in record["outputs"].values()}
        assert kinds >= {"bytes", "text", "value", "executable", "link", "folder"}
        assert {record["passed"] for record in records} == {None, True, False}


def test_the_store_reads_back(facts, with_store):
    assert stored.notes(with_store.path, facts["notes"]) == facts["notes"]
    assert stored.local_records(with_store.path, facts["store"]) == facts["store"]


def test_the_store_verifies_and_survives_a_collection(facts, with_store):
    assert "Damaged: 0." in with_store.doit("cache:verify", "cache:gc", "cache:stats")
    assert stored.local_records(with_store.path, facts["store"]) == facts["store"]


def test_a_build_on_the_store_is_right_and_loses_nothing(facts, with_store):
    build_and_compare(with_store, facts)
    with_store.doit("validate:mlp", "cache:gc")
    # A stage that runs again may replace its memo.
    results = {name: record for name, record in facts["store"].items() if not name.startswith("expansion/")}
    assert stored.local_records(with_store.path, results) == results


def test_the_remote_reads_back_under_its_key(facts, with_remote):
    assert {record["signer"] for record in facts["remote"].values()} == set(facts["policy"]["trusted"])
    assert stored.remote_records(with_remote.path, facts["remote"]) == facts["remote"]


def test_its_signatures_hold_under_no_other_key(facts, with_remote):
    (own,), other = facts["policy"]["trusted"], with_remote.ipubuild("keygen").strip()
    with_remote.replace("cache/policy.toml", own, other)
    nothing = dict.fromkeys(facts["remote"])
    assert stored.remote_records(with_remote.path, facts["remote"]) == nothing

    # Now each record names the trusted key as its signer, so only the signature can give it away.
    for file in files(with_remote.path / REMOTE, "results"):
        envelope = zstandard.decompress(file.read_bytes())
        file.write_bytes(zstandard.compress(envelope.replace(own.encode(), other.encode(), 1)))
    assert stored.remote_records(with_remote.path, facts["remote"]) == nothing


def test_the_remote_verifies_and_survives_pruning(facts, with_remote):
    said = with_remote.doit("cache:verify-remote", "cache:prune", "size=1GB", "age=30days", **WRITING)
    assert re.search(r"checked: [1-9].*Damaged: 0\.", said)
    assert stored.remote_records(with_remote.path, facts["remote"]) == facts["remote"]


def test_a_build_on_the_remote_is_right_and_loses_nothing(facts, with_remote):
    with_remote.doit("cache:pull", "target=files")
    build_and_compare(with_remote, facts, **WRITING)
    with_remote.doit("cache:push", "cache:verify-remote", **WRITING)
    shutil.rmtree(with_remote.path / STORE)
    assert stored.remote_records(with_remote.path, facts["remote"]) == facts["remote"]
