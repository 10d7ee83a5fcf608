"""A result of very many small files has a record that is too large for its slot."""

import ctypes
import json
import os
import threading
import time

import pytest
from projects import shape, shell

from ipubuild.core.errors import BuildError
from ipubuild.core.store.blob import digest_of, inline_blob
from ipubuild.core.store.records import Record, key_of
from ipubuild.core.store.remote import objects, revocations, slots, upload
from ipubuild.core.store.remote.envelope import seal
from ipubuild.core.tasks.cache import entries, sharing

MAKE = shell("make", "mkdir o; cd o; seq 9000 | split -b 400", outputs=["o"], trace=False)
READ = shell("read", "cat o/* OUTSIDE >all", needs=["make"], outputs=["all"])


@pytest.fixture
def _small_slots(monkeypatch):
    """No record fits, and that of `make` takes several chunks."""
    monkeypatch.setattr(slots, "SLOT_LIMIT", 100)
    monkeypatch.setattr(objects, "CHUNK_SIZE", 1 << 14)


@pytest.fixture
def team(outside, _small_slots):
    return lambda *policy, rule=MAKE: outside[1](rule).remote(*policy)


def record_of(outputs):
    return Record(key_of({"name": "many"}), {"name": "many"}, outputs, "many", time.time(), 0, 0)


def test_files_that_do_not_compress_are_shared_in_small_uploads(any_remote, clone, noise):
    record = record_of({str(name): inline_blob(noise(4096)) for name in range(12_500)})
    assert len(record.encode()) > objects.TEXT_LIMIT
    with clone().session() as (remote, _):
        assert remote.push(record) == "sent"
        sizes = [row.size for folder in ("results", "chunks") for row in remote.link.listing(folder)]
    assert max(sizes) <= objects.frame_limit(objects.CHUNK_SIZE)
    with clone().session() as (remote, _):
        assert remote.lookup(record.key).outputs == record.outputs


@pytest.mark.parametrize("is_signed", [False, True])
def test_results_and_leads_are_shared_verified_and_pruned(any_remote, team, sign_as, capsys, is_signed):
    trust = sign_as("ci") if is_signed else ""
    author, mate = (team(trust, rule=MAKE + READ) for _ in range(2))
    assert author.build() == {"make", "read"}
    assert "Results removed: 0. Freed 0 bytes" in author.task(sharing.prune, size="1GB")
    assert "Damaged: 0" in author.task(sharing.verify)
    assert mate.build() == set()
    assert shape(mate.root / "build/t") == shape(author.root / "build/t")
    assert "2 already there. Uploaded 0 bytes" in author.task(sharing.push)
    assert "Results removed: 2" in author.task(sharing.prune, size="0B")
    assert "Objects checked: 0" in author.task(sharing.verify)
    assert not capsys.readouterr().err


def test_a_prune_takes_old_chunks_only_when_no_slot_points_to_them(shared, team):
    (author := team()).build()
    for is_revoked in False, True:
        if is_revoked:
            author.task(entries.revoke, entry="t/make")
        for path in shared.glob("chunks/*"):
            os.utime(path, (0, 0))
        author.task(sharing.prune, size="1GB")
        assert any(shared.glob("chunks/*")) != is_revoked
        assert bool(team().build()) == is_revoked


def test_a_signature_covers_the_chunks(shared, team, sign_as):
    trust = sign_as("ci")
    team(trust).build()
    own = next(shared.glob("results/*.*"))
    parts = json.loads(own.read_text())
    text = b"".join(objects.decompress((shared / "chunks" / name).read_bytes(), size) for name, size in parts)
    signature, _, body = text.split(b"\n")
    body = body.replace(b'xaa":', b'bad":')
    forged = slots.pack(f"{digest_of(body)}\n".encode() + body, signature.decode())
    for chunk in forged.chunks:
        (shared / "chunks" / digest_of(chunk)).write_bytes(objects.compress(chunk))
    for path in shared.glob("results/*"):
        path.write_bytes(forged.slot)
    (credulous := team('mode = "read-only"')).build()
    assert (credulous.root / "build/t/o/bad").exists()
    assert team(trust).build() == {"make"}


@pytest.mark.parametrize("mender", ["build", "verify"])
@pytest.mark.parametrize("harm", ["damaged", "evicted"])
def test_a_bad_chunk_is_a_miss_and_is_replaced(shared, team, capsys, harm, mender):
    (author := team()).build()
    for path in shared.glob("chunks/*"):
        path.write_bytes(b"wrong") if harm == "damaged" else path.unlink()
    if mender == "build":
        assert team().build() == {"make"}
        assert capsys.readouterr().err.count("warning:") == 1
    else:
        with pytest.raises(BuildError, match="They were removed"):
            author.task(sharing.verify)
        author.task(sharing.push)
    assert team().build() == set()


@pytest.mark.parametrize(
    "sizes", [[4 << 20] * 257, [1] * 2000, [1 << 29], [4 << 20] * 257 + [-(4 << 20)]], ids=len
)
def test_a_slot_that_points_to_too_much_is_not_followed(mock, clone, sizes):
    key = record_of({}).key
    mock.objects[f"/v1/results/{key}"] = json.dumps([["0" * 64, size] for size in sizes]).encode()
    with clone().session() as (remote, _):
        assert remote.lookup(key) is None
    assert not mock.paths("GET", "chunks")


@pytest.mark.parametrize("limit, value", [("RECORD_LIMIT", 50_000), ("MOST_VALUES", 200)])
def test_what_readers_refuse_is_not_uploaded(shared, team, monkeypatch, capsys, limit, value):
    team().build()
    before = {path: path.read_bytes() for path in shared.glob("*/*")}
    monkeypatch.setattr(slots, limit, value)
    assert (author := team()).build() == {"make"}
    assert "t/make is not shared, as its record" in capsys.readouterr().err
    assert "1 too large" in author.task(sharing.push)
    assert {path: path.read_bytes() for path in shared.glob("*/*")} == before


def test_nor_is_a_list_or_an_index_that_is_too_long(shared, clone, noise, monkeypatch, capsys):
    monkeypatch.setattr(upload, "TEXT_LIMIT", 100)
    record = (author := clone()).share("joined", noise(5000), noise(5000))
    assert "joined is not shared" in capsys.readouterr().err
    assert not any(shared.glob("results/*"))
    monkeypatch.setattr(revocations, "TEXT_LIMIT", 100)
    with pytest.raises(BuildError, match="index of revocations is full"):
        author.task(entries.revoke, entry=record.key)
    assert not (shared / "revocations/index").exists()


def test_a_record_that_fits_lies_in_its_slot_as_earlier_releases_expect():
    body = bytes(objects.TEXT_LIMIT - 1)
    assert slots.pack(body, "") == (seal(body, ""), [])
    assert slots.pack(body, "x").chunks


def test_the_files_of_one_result_are_sent_at_once(mock, clone, noise):
    together = threading.Barrier(4, timeout=3)
    mock.intercept = lambda handler: handler.command == "HEAD" and together.wait() < 0
    with clone().session() as (remote, store):
        assert remote.push(record_of({name: store.blobs.put(noise(5000)) for name in "abcd"})) == "sent"


def test_the_time_that_parsing_keeps_other_threads_waiting_is_no_silence(mock, clone):
    def hold_the_interpreter(_):
        time.sleep(0.1)
        ctypes.PyDLL(None).usleep(1_500_000)
        time.sleep(0.1)

    mock.intercept = hold_the_interpreter
    with clone().remote('timeout = "1 second"').session() as (remote, _):
        assert not remote.link.has("chunks/x")
