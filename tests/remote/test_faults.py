import json
import random

import pytest
from projects import chain_output
from remotes import FAULTS

from ipubuild.core.errors import BuildError
from ipubuild.core.store.blob import digest_of
from ipubuild.core.store.blobs import MissingBlob
from ipubuild.core.store.remote import link
from ipubuild.core.store.remote.objects import CHUNK_SIZE
from ipubuild.core.tasks.cache import sharing

BRIEF = 'timeout = "0.5 seconds"'


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(link, "BACKOFF", (0, 0, 0))


@pytest.mark.parametrize("where", ["/results/", "/chunks/"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.usefixtures("_either_delivery")
def test_a_fault_costs_one_warning_and_no_byte(mock, clone, capsys, fault, where):
    clone().build()
    mock.when = lambda _, path: where in path
    mock.fail(fault)
    project = clone().remote(BRIEF)
    assert project.build() == {"upper", "twice"}
    assert project.read("build/t/out") == chain_output("a")
    assert capsys.readouterr().err.count("warning:") == 1


@pytest.mark.parametrize("fault", ["down", "hang", "drop", "403", "500"])
def test_a_failed_upload_fails_only_an_explicit_push(mock, clone, capsys, fault):
    mock.when = lambda method, _: method == "PUT"
    mock.fail(fault)
    project = clone().remote(BRIEF)
    project.build()
    assert capsys.readouterr().err.count("warning:") == 1
    with pytest.raises(BuildError, match="Cannot use the remote"):
        project.task(sharing.push)


def test_doit_exits_from_a_hung_remote_which_it_asks_once(mock, clone):
    mock.fail("hang")
    project = clone().remote(BRIEF)
    assert project.doit("build:t").count("warning:") == 1
    assert len(mock.requests) == 1
    assert "silent for 0.5 s" in project.doit("cache:push", status=1)


def test_a_hung_bucket_is_given_up(mock, clone):
    mock.fail("hang")
    options = f'endpoint = "{mock.url}", region = "r", access_key_id = "a", secret_access_key = "b"'
    project = clone().remote(BRIEF, f"options = {{ {options} }}")
    assert project.doit("build:t", IPUBUILD_REMOTE="s3://bucket").count("warning:") == 1


def test_a_refused_upload_does_not_stop_reading(mock, clone):
    clone().build()
    mock.fault, mock.when = "403", lambda method, _: method == "PUT"
    assert clone("A").build() == {"upper"}


def test_a_slow_but_live_download_has_no_deadline(mock, clone, capsys):
    clone().build()
    mock.fault, mock.when = "slow", lambda _, path: "/chunks/" in path  # It takes 1.5 s.
    assert clone().remote('timeout = "1 second"').build() == set()
    assert not capsys.readouterr().err


@pytest.mark.parametrize("fault", ["drop", "500", "truncate"])
def test_a_passing_fault_is_retried(mock, clone, capsys, fault):
    mock.fault, mock.when = fault, lambda *request: mock.requests.count(request) % 2
    clone().build()
    assert clone().build() == set()
    assert not capsys.readouterr().err


def test_a_folder_that_cannot_be_used_fails_no_build(shared, clone, capsys):
    shared.parent.write_text("a file")
    assert clone().build() == {"upper", "twice"}
    assert capsys.readouterr().err.count("warning:") == 1


@pytest.mark.parametrize("folder", ["chunks", "results"])
@pytest.mark.parametrize("harm", ["empty", "half", "swapped", "evicted"])
@pytest.mark.usefixtures("_either_delivery")
def test_a_damaged_or_evicted_object_is_a_miss_and_is_replaced(shared, clone, folder, harm):
    clone().build()
    paths = sorted(shared.glob(f"{folder}/*"))
    for path, other in zip(paths, [path.read_bytes() for path in reversed(paths)], strict=True):
        data = path.read_bytes()
        path.unlink()
        if harm != "evicted":
            path.write_bytes({"empty": b"", "half": data[: len(data) // 2], "swapped": other}[harm])
    mender = clone()
    assert mender.build() == {"upper", "twice"}
    assert mender.read("build/t/out") == chain_output("a")
    assert clone().build() == set()
    assert "Damaged: 0" in mender.task(sharing.verify)


@pytest.mark.parametrize("harm", ["reordered", "short", "itself", "garbage"])
@pytest.mark.usefixtures("_either_delivery")
def test_a_wrong_list_of_sound_chunks_changes_no_byte(shared, clone, capsys, harm):
    data = random.Random(0).randbytes(1000) * (CHUNK_SIZE // 1500)

    def fresh():
        project = clone()
        (project.root / "in.txt").write_text(data.hex()[: CHUNK_SIZE * 2 // 3])
        return project

    author, mender = fresh(), fresh()
    author.build()
    (path,) = shared.glob("lists/*")
    parts = json.loads(path.read_text())
    whole = [[path.name, sum(size for _, size in parts)]]
    wrong = {"reordered": parts[::-1], "short": parts[:1], "itself": whole, "garbage": [[1, 2]]}[harm]
    path.write_text(json.dumps(wrong))
    assert mender.build() == {"twice"}
    assert mender.read("build/t/out") == author.read("build/t/out")
    assert capsys.readouterr().err.count("warning:") == 1
    assert fresh().build() == set()


def test_a_stream_is_in_order_and_fetches_a_repeated_part_once(mock, clone, noise):
    large, small = noise(2 * CHUNK_SIZE + 5000), [noise(5000) for _ in range(20)]
    parts = [b"head", large, *small, large, small[0]]
    record = clone().share("big", *parts)
    mock.requests.clear()
    with clone().session() as (remote, store):
        assert b"".join(remote.stream(record.outputs)) == b"".join(parts)
        assert store.blobs.read(record.outputs) == b"".join(parts)
    assert len(mock.requests) == len(set(mock.requests))


def test_a_stream_that_breaks_midway_is_refused(mock, clone, noise):
    parts = [noise(5000) for _ in range(20)]
    blob = clone().share("big", *parts).outputs
    mock.when = lambda _, path: digest_of(parts[15]) in path
    mock.fail("500")
    with clone().session() as (remote, store), pytest.raises(MissingBlob):
        list(store.blobs.chunks(blob, remote.stream(blob)))


def test_collection_spares_what_is_being_fetched_or_sent(shared, clone, noise):
    from ipubuild.core.store.upkeep import collect

    data = noise(CHUNK_SIZE + 5000)
    record = clone().share("big", data)
    reader = clone()
    with reader.session() as (remote, store):
        remote.fetch([record.outputs])
        with reader.session() as (_, other):
            collect(other)
        assert store.blobs.read(record.outputs) == data
