import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import time_machine
import zstandard
from projects import shell, wait_until

from ipubuild.core.errors import BuildError
from ipubuild.core.store.blob import digest_of
from ipubuild.core.store.remote.folder import FolderBackend
from ipubuild.core.tasks import explain
from ipubuild.core.tasks.cache import entries, sharing

SOURCE = shell("s", "cat OUTSIDE >o", outputs=["o"], trace=False)  # A false promise.
READER = shell("reader", "cat o in.txt >out", needs=["s"], inputs=["in.txt"], outputs=["out"], tools=[])
CHECK = shell("check", "true", pool="verdict", tools=[])


@pytest.fixture
def spread(outside):
    """Gives some checkouts the bad result, and then mends its cause."""
    file, make = outside

    def build(count, rule=SOURCE, *policy):
        projects = [make(rule).remote(*policy) for _ in range(count)]
        for project in projects:
            project.build()
        file.write_text("good")
        return projects

    return build


def delivered(project):
    project.build()
    return project.read("build/t/o")


def test_no_push_brings_it_back_and_a_later_result_is_welcome(any_remote, spread, outside):
    maker, keeper = spread(2)
    assert "Revoked every result" in keeper.task(entries.revoke, entry="t/s")
    assert "Results: none. Uploaded 0 bytes.\nRevoked results dropped from the store: 1" in maker.task(
        sharing.push
    )
    assert "were revoked" in maker.task(entries.show, entry="build/t/o")
    assert "Objects checked: 0" in keeper.task(sharing.verify)
    keeper.task(sharing.prune, size="0B")
    fresh = outside[1](SOURCE)
    assert delivered(fresh) == "good"
    assert fresh.reason("s") == "its result was revoked"
    assert "This one is later, and stands" in fresh.task(entries.show, entry="t/s")
    for project in maker, keeper:
        assert (delivered(project), project.ran()) == ("good", set())


@pytest.mark.parametrize("task", ["cache:pull", "cache:push", "gate", "validate:t", "validate"])
def test_a_warm_store_drops_it(shared, spread, task):
    keeper, warm = spread(2, SOURCE + CHECK)
    warm.doit("lock:t")
    keeper.task(entries.revoke, entry="t/s")
    assert delivered(warm) == "bad"  # A no-op asks nothing.
    said = warm.doit(task, status=int(task == "gate"))  # The lock has the bad bytes.
    assert "Checking all" not in said
    warm.build(remote=False)
    assert warm.read("build/t/o") == "good"


@pytest.mark.parametrize("cause", ["a reader's miss", "another target's miss", "a download"])
def test_the_build_that_hears_of_it_delivers_nothing_built_on_it(any_remote, spread, cause):
    padded = READER.replace("in.txt >out", "in.txt >out; seq 3000 >>out")
    keeper, warm = spread(2, SOURCE + padded)
    keeper.task(entries.revoke, entry="t/s")
    warm.write({"rules/u.toml": shell("u", "echo >u", outputs=["u"], tools=[])})
    if cause == "a reader's miss":
        warm.write({"in.txt": "b"})
    if cause == "a download":
        for path in (warm.root / "build/t/out", *warm.blobs()):
            path.unlink()
        warm.build()
    else:
        said = warm.doit("build:t", *["build:u"] * (cause != "a reader's miss"))
        assert said.count("run   t/reader") == 1
    assert warm.read("build/t/out").startswith("good")


def test_explain_foresees_it(shared, spread):
    keeper, warm = spread(2, SOURCE + READER)
    keeper.task(entries.revoke, entry="t/s")
    warm.write({"in.txt": "b"})
    assert "t/s: its result was revoked" in warm.task(explain.run, about="t")


def test_a_copy_that_is_put_back_or_cannot_be_deleted_is_not_used(mock, spread, outside):
    (keeper,) = spread(1)
    assert "keeps its copy" in keeper.task(entries.revoke, entry="build/t/o")  # It has only GET and PUT.
    assert delivered(outside[1](SOURCE)) == "good"
    assert (delivered(keeper), keeper.ran()) == ("good", set())


@pytest.mark.parametrize("who", ["maker", "revoker"])
def test_a_clock_that_is_ahead_changes_nothing(shared, spread, outside, who):
    with time_machine.travel(time.time() + 86400 * (who == "maker")):
        (maker,) = spread(1)
    with time_machine.travel(time.time() + 86400 * (who == "revoker")):
        outside[1](SOURCE).task(entries.revoke, entry="t/s")
    assert delivered(outside[1](SOURCE)) == "good"
    maker.task(sharing.pull)
    assert (delivered(maker), maker.ran()) == ("good", set())


def test_a_run_that_had_begun_is_covered(shared, spread, outside, tmp_path):
    slow = SOURCE.replace(
        ">o", f">o; touch {tmp_path}/begun; while [ -e {tmp_path}/hold ]; do sleep 0.01; done"
    )
    (keeper,) = spread(1, slow)
    outside[0].write_text("bad")
    (tmp_path / "begun").rename(tmp_path / "hold")
    with outside[1](slow).start("-a", "build:t") as running:
        wait_until((tmp_path / "begun").exists)
        outside[0].write_text("good")
        keeper.task(entries.revoke, entry="t/s")
        (tmp_path / "hold").unlink()
        assert "1 ran" in running.communicate()[0]
    assert delivered(outside[1](slow)) == "good"


def test_a_copy_in_a_signer_s_slot_is_not_used(mock, spread, outside, sign_as):
    (keeper,) = spread(1, SOURCE, trust := sign_as("ci"))
    keeper.task(entries.revoke, entry="t/s")
    with outside[1](SOURCE).remote(trust).session() as (remote, _):
        assert remote.lookup(keeper.rows["s"]["key"]) is None


def test_a_folder_that_is_not_mounted_is_not_an_empty_one(shared, spread):
    (warm,) = spread(1, SOURCE + CHECK)
    shared.parent.rename(shared.parent.with_name("away"))
    assert "could not be asked for a newer verdict: there is no such folder" in warm.doit("validate:t")
    assert "no such folder" in warm.doit("cache:pull")
    assert "no such folder" in warm.doit("cache:revoke", "entry=t/s", status=1)
    assert not shared.parent.exists()


def test_a_gate_without_verdicts_reports_that_it_could_not_ask(mock, spread):
    (warm,) = spread(1)
    warm.doit("lock:t")
    mock.fail("403")
    warm.doit("gate", status=1)  # repro finds that the cause has been mended.
    for suffix in "md", "json", "xml":
        assert "could not be asked for revocations" in warm.read(f"build/gate.{suffix}")


def test_it_is_believed_as_records_are(any_remote, spread, outside, sign_as, capsys):
    trust = sign_as("ci")
    (warm,) = spread(1, SOURCE, trust)
    sign_as("stranger")
    with pytest.raises(BuildError, match="no key in trusted_keys"):
        warm.task(entries.revoke, entry="t/s")
    outside[1](SOURCE).task(entries.revoke, entry="t/s")
    warm.task(sharing.pull)
    assert delivered(warm) == "bad"
    sign_as("ci")
    warm.task(sharing.push)
    assert delivered(outside[1](SOURCE).remote(trust)) == "bad"
    assert capsys.readouterr().err.count("was revoked, but by no trusted key") == 2
    outside[1](SOURCE).remote(trust).task(entries.revoke, entry=warm.rows["s"]["key"])
    warm.task(sharing.pull)
    assert delivered(warm) == "good"


def test_a_signature_covers_the_key(shared, spread, sign_as):
    (warm,) = spread(1, SOURCE, sign_as("ci"))
    warm.task(entries.revoke, entry="a" * 64)
    index = shared / "revocations/index"
    body = zstandard.decompress(index.read_bytes())[65:].replace(b"a" * 64, warm.rows["s"]["key"].encode())
    index.write_bytes(zstandard.compress(f"{digest_of(body)}\n".encode() + body))
    warm.task(sharing.pull)
    assert delivered(warm) == "bad"


def test_revocations_made_at_once_all_stand(any_remote, clone):
    clone().build()
    keys = [str(digit) * 64 for digit in range(6)]
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda key, who: who.task(entries.revoke, entry=key), keys, [clone() for _ in keys]))
    with clone().session() as (remote, _):
        assert sorted(remote.results.revocations()) == keys


def test_a_writer_that_overwrote_another_s_revocation_restores_it(shared, clone, monkeypatch):
    put = FolderBackend.put
    shared.mkdir(parents=True)

    def overtaken(backend, name, *rest):
        if name.endswith("index"):
            monkeypatch.setattr(FolderBackend, "put", put)
            clone().task(entries.revoke, entry="b" * 64)
        put(backend, name, *rest)

    monkeypatch.setattr(FolderBackend, "put", overtaken)
    clone().task(entries.revoke, entry="a" * 64)
    with clone().session() as (remote, _):
        assert len(remote.results.revocations()) == 2


def test_nothing_is_believed_while_the_index_is_damaged(shared, clone, capsys):
    clone().build()
    clone().task(entries.revoke, entry="a" * 64)
    (shared / "revocations/index").write_text("damaged")
    assert clone().build() == {"upper", "twice"}
    assert capsys.readouterr().err.count("`cache:verify-remote` mends that") == 1
    with pytest.raises(BuildError, match="removed or mended"):
        clone().task(sharing.verify)
    assert clone().build() == set()
    assert "were revoked" in clone().task(entries.show, entry="a" * 8)


def test_a_stage_that_could_mean_two_results_is_refused(shared, clone):
    project, teammate = clone(), clone("b")
    for each in project, teammate:
        each.build()
    project.write({"in.txt": "b"})
    with pytest.raises(BuildError, match="Name one by its key") as caught:
        project.task(entries.revoke, entry="t/upper")
    assert all(each.rows["upper"]["key"][:12] in str(caught.value) for each in (project, teammate))
    project.task(entries.revoke, entry=teammate.rows["upper"]["key"][:12])
    assert [clone(text).build() for text in "ab"] == [set(), {"upper"}]


@pytest.mark.parametrize(
    "policy, entry, message",
    [
        ("", "", "Say what to revoke"),
        ("", "t/uper", "Did you mean 't/upper'"),
        ("", "t/upper", "No result for t/upper"),
        ("", "in.txt", "No result in the store has the bytes"),
        ('mode = "read-only"', "a" * 64, "read-only"),
    ],
)
def test_a_revocation_that_cannot_be_made_gets_its_cause(shared, clone, policy, entry, message):
    shared.mkdir(parents=True)
    with pytest.raises(BuildError, match=message):
        clone().remote(policy).task(entries.revoke, entry=entry)
    assert not list(shared.glob("revocations/*"))


def test_a_salt_starts_everyone_afresh(shared, spread, outside):
    (warm,) = spread(1)
    fresh = outside[1](SOURCE)
    for project, salt in (warm, '"2"'), (fresh, "2"):
        project.write({"cache/policy.toml": f"salt = {salt}"})
        assert delivered(project) == "good"
    assert (warm.reason("s"), fresh.ran()) == ('salt added: "2"', set())
    assert "byte-identical" in warm.doit("repro:t")


def test_a_result_that_only_a_store_with_a_fast_clock_has_does_not_escape(any_remote, outside):
    file, make = outside
    (author := make(SOURCE)).build()
    with time_machine.travel(time.time() + 86400):
        (offline := make(SOURCE)).build(remote=False)
    file.write_text("good")
    author.task(entries.revoke, entry="t/s")
    offline.task(sharing.push)
    assert delivered(make(SOURCE)) == delivered(offline) == "good"


def test_a_check_does_not_pass_on_a_revoked_result(shared, outside):
    file, make = outside
    author, teammate = make(SOURCE), make(SOURCE)
    author.build()
    teammate.doit("lock:t")
    file.write_text("good")
    author.task(entries.revoke, entry="t/s")
    assert "differ from rules/t.lock" in teammate.doit("check:t", status=1)


def test_a_task_that_read_a_revoked_result_fails_the_command(shared, outside):
    file, make = outside
    author, teammate = make(SOURCE), make(SOURCE)
    author.build()
    teammate.build()
    file.write_text("good")
    author.task(entries.revoke, entry="t/s")
    use = "def task_use():\n    return {'actions': ['cp build/t/o copy'], 'file_dep': ['build/t/o']}\n"
    later = shell("s", "touch o", outputs=["o"], after=["use"])
    teammate.write({"dodo.py": teammate.read("dodo.py") + use, "rules/later.toml": later})
    assert "use came after build:t, whose files have changed since" in teammate.doit("build:later", status=1)
    teammate.doit("build:later")
    assert teammate.read("copy") == "good"
