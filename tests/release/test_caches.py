"""A release's store and remote open whole. A changed key may miss, so no test here asks for a cache hit."""

import re
import shutil

import pytest
import zstandard
from release import stored
from release.checkout import REMOTE, STORE
from release.releases import since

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
    project.doit("build:approved", *(f"build:{name}" for name in facts["delivered"]), **environment)
    assert {name: project.delivered(name) for name in facts["delivered"]} == facts["delivered"]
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


@since("e314566")
def test_the_frozen_caches_hold_leads_logs_origins_and_a_flaky_verdict(facts):
    for place in "store", "remote":
        leads = {lead["name"]: lead for lead in facts[f"{place} leads"].values()}
        assert len(leads["lead/traced/pick"]["read sets"]) == 2
        assert len(leads["lead/looking/survey"]["observations"]) > 1
        records = facts[place].values()
        sizes = [int(record["log"].split()[0]) for record in records if "log" in record]
        assert min(sizes) < 4096 < max(sizes)
        origins = [record["origin"] for record in records if "origin" in record]
        assert {(each.get("user"), each.get("host"), each["dirty"]) for each in origins} == {
            ("builder", "workstation", False),
            (None, None, True),
        }
        assert any("contradicted" in record for record in records)


@since("e314566")
def test_the_stores_leads_read_back_and_survive_a_collection(facts, with_store):
    with_store.doit("cache:verify", "cache:gc")
    assert stored.local_records(with_store.path, facts["store leads"]) == facts["store leads"]


@since("e314566")
def test_the_remotes_hints_and_revocations_read_back_and_survive_pruning(facts, with_remote):
    for tasks in [], ["cache:verify-remote", "cache:prune", "size=1GB", "age=30days"]:
        if tasks:
            with_remote.doit(*tasks, **WRITING)
        assert stored.remote_records(with_remote.path, facts["remote leads"]) == facts["remote leads"]
        assert stored.latest(with_remote.path, facts["latest"]) == facts["latest"]
        assert stored.revocations(with_remote.path) == facts["revocations"]


@since("e314566")
def test_log_prints_the_stored_logs_and_the_output_of_a_failed_run(with_store):
    said = with_store.doit("log:noisy", "log:looking", "log:failing")
    assert "".join(f"{number}\n" for number in range(1, 2001)) in said
    for words in "warning: ${LICENCE} expires soon", "Surveyed with ${LICENCE}.", "The tool jams.":
        assert words in said


@since("e314566")
def test_show_says_who_made_a_result_and_who_revoked_the_one_before(facts, with_remote):
    key = facts["revoked"]["replaced"]
    who = f"by builder on workstation, at commit {facts['remote'][key]['origin']['commit']} (clean)"
    said = with_remote.doit("cache:show", f"entry={key[:8]}")
    assert re.search(rf"made .* {re.escape(who)}\n", said)
    assert f"revoked {who}" in said


@since("e314566")
def test_an_anonymous_policy_leaves_names_out(project):
    project.replace("cache/policy.toml", "anonymous = false", "anonymous = true")
    project.doit("noisy/short", LOGNAME="somebody")
    assert "somebody" not in project.doit("cache:show", "entry=noisy/short")


@since("e314566")
def test_explain_compares_a_miss_with_the_teams_latest(facts, with_remote):
    with_remote.replace("rules/noisy.toml", "seq 2000", "seq 3")
    said = with_remote.doit("explain:noisy", "against=team")
    assert f"from the team's latest ({facts['latest']['noisy/long'][:12]}" in said


@since("e314566")
def test_a_revoked_result_stays_revoked(facts, with_store, with_remote):
    project, withdrawn, replaced = with_remote, facts["revoked"]["withdrawn"], facts["revoked"]["replaced"]
    bad, good = f"program/{withdrawn}", f"program/{replaced}"
    assert stored.local_records(project.path, [bad]) == {bad: facts["store"][bad]}
    assert (project.path / REMOTE / "v1/results" / withdrawn).exists()

    project.doit("cache:push", **WRITING)
    assert stored.local_records(project.path, [bad, good]) == {bad: None, good: facts["store"][good]}
    standing = {withdrawn: None, replaced: facts["remote"][replaced]}
    assert stored.remote_records(project.path, standing) == standing
    project.doit("build:recalled")
    assert project.read("build/recalled/withdrawn") == project.read("build/recalled/replaced") == "good\n"


@since("e314566")
def test_the_index_of_revocations_is_rebuilt_from_their_objects(facts, with_remote):
    (with_remote.path / REMOTE / "v1/revocations/index").unlink()
    with_remote.doit("cache:verify-remote", status=1, **WRITING)
    assert stored.revocations(with_remote.path) == facts["revocations"]


@since("e314566")
def test_a_new_revocation_joins_the_frozen_ones(facts, with_remote):
    (own,), other = facts["policy"]["trusted"], with_remote.ipubuild("keygen").strip()
    key = facts["latest"]["noisy/long"]
    with_remote.replace("cache/policy.toml", own, f'{own}", "{other}')
    with_remote.doit("cache:revoke", f"entry={key}", **WRITING)
    now = stored.revocations(with_remote.path)
    assert now == facts["revocations"] | {key: now[key]}

    with_remote.replace("cache/policy.toml", f'{own}", "', "")
    assert set(stored.revocations(with_remote.path)) == {key}
