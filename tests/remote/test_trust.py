import stat
from dataclasses import replace

import pytest
import zstandard
from projects import chain_output, shell

from ipubuild import cli, command
from ipubuild.core.declare.stage import Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError
from ipubuild.core.store.blob import Blob, inline_blob
from ipubuild.core.store.remote import link, objects
from ipubuild.core.store.remote.envelope import body_of, seal, unseal
from ipubuild.core.tasks.cache import sharing

RANDOM = shell("dice", "head -c 5000 /dev/urandom | od >out", outputs=["out"], tools=[])


def plant(shared, **changes):
    """Changes the record of `twice`, keeping its signature line."""
    for path in shared.glob("results/*"):
        envelope = unseal(path.read_bytes(), path.name[:64])
        if envelope.record.name == "t/twice":
            path.write_bytes(seal(replace(envelope.record, **changes).encode(), envelope.signature))


def test_keygen_keeps_the_secret_and_never_replaces_it(tmp_path, shared, clone, capsys, monkeypatch):
    assert cli.main(["keygen"]) == 0
    public, said = capsys.readouterr()
    file = tmp_path / "config/ipubuild/signing.key"
    secret = file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert secret.strip()[-64:] not in public + said
    assert cli.main(["keygen"]) == 0
    assert capsys.readouterr().out == public
    trust = f'trusted_keys = ["{public.strip()}"]'
    clone().build()
    assert clone().remote(trust).build() == set()
    file.write_text("notes")
    assert cli.main(["keygen"]) == 2
    assert file.read_text() == "notes"
    monkeypatch.setenv("IPUBUILD_SIGNING_KEY", f"{secret}\r\n")
    clone("b").build()
    assert clone("b").remote(trust).build() == set()


@pytest.mark.parametrize("planter", [None, "stranger", "forger"])
def test_a_planted_result_is_ignored_and_cannot_block_a_signed_one(shared, clone, sign_as, capsys, planter):
    trust = sign_as("ci")
    sign_as("ci" if planter == "forger" else planter)
    clone().build()
    plant(shared, outputs={"out": inline_blob(b"planted")})
    sign_as("ci")
    builder = clone().remote(trust)
    assert "twice" in builder.build()
    assert capsys.readouterr().err.count("no trusted key has signed") == 1
    sign_as(planter if planter != "forger" else None)
    clone().build(always=True)
    reader = clone().remote(trust)
    assert reader.build() == set()
    assert reader.read("build/t/out") == builder.read("build/t/out") == chain_output("a")


def test_what_was_fetched_unchecked_is_neither_signed_nor_kept_once_keys_are_listed(shared, clone, sign_as):
    clone().build()
    plant(shared, outputs={"out": inline_blob(b"planted")})
    trust, victim = sign_as("victim"), clone()
    victim.build()
    assert victim.read("build/t/out") == "planted"
    victim.task(sharing.prune, size="0B")
    assert "1 sent" in victim.task(sharing.push)
    assert len(list(shared.glob("results/*.*"))) == 2  # The two leads, which vouch for nothing.
    assert victim.remote(trust).build() == {"upper", "twice"}
    assert victim.read("build/t/out") == chain_output("a")


def test_a_push_signs_earlier_results_and_a_removed_key_counts_no_more(shared, clone, sign_as):
    author = clone()
    author.build()
    trust = sign_as("author")
    author.remote(trust).task(sharing.push)
    other_trust, reader = sign_as("reader"), clone()
    assert reader.remote(trust).build() == set()
    assert reader.remote(other_trust).build() == {"upper", "twice"}


def test_another_s_result_is_passed_on_under_its_maker_s_signature(shared, clone, sign_as, monkeypatch):
    """A lead is signed by whoever sends it, so these stages have none."""
    monkeypatch.setitem(command.__kwdefaults__, "trace", False)
    only_maker = sign_as("maker")
    clone().build()
    only_relay = sign_as("relay")
    relay = clone().remote(only_maker.replace("]", ", ") + only_relay.partition("[")[2])
    relay.task(sharing.pull)
    relay.task(sharing.prune, size="0B")
    assert "2 sent" in relay.task(sharing.push)
    assert clone().remote(only_maker).build() == set()
    assert clone().remote(only_relay).build() == {"upper", "twice"}


def test_a_bad_signing_key_fails_a_push_and_no_build(shared, clone, monkeypatch, capsys):
    monkeypatch.setenv("IPUBUILD_SIGNING_KEY", "hunter2")
    project = clone()
    project.build()
    warnings = capsys.readouterr().err
    assert "IPUBUILD_SIGNING_KEY" in warnings and "hunter2" not in warnings
    with pytest.raises(BuildError, match="IPUBUILD_SIGNING_KEY"):
        project.task(sharing.push)


FILE, UP = inline_blob(b"planted"), inline_blob(b"..", "link")


@pytest.mark.parametrize(
    "changes",
    [
        {"outputs": {"../escaped": FILE}},
        {"outputs": {"..": {"escaped": FILE}}},
        {"outputs": {"up": UP, "up/escaped": FILE}},
        {"outputs": {"out": UP}},
        {"outputs": {"a/up": UP, "out": inline_blob(b"a/up/..", "link")}},
        {"outputs": {"out": Blob("../" * 21 + "x", 5000)}},
        {"outputs": {"out": replace(FILE, kind="device")}},
        {"outputs": {"./out": FILE}},
        {"seconds": "long"},
        {"created": float("inf")},
        {"manifest": []},
        {"passed": False},
        {"origin": ["someone"]},
        {"contradicted": 1e300},
        {"log": {"a": FILE}},
    ],
)
def test_a_malformed_record_is_a_miss_and_writes_nothing_outside(shared, clone, changes):
    clone().build()
    plant(shared, **changes)
    victim = clone()
    assert victim.build() == {"twice"}
    assert victim.read("build/t/out") == chain_output("a")
    assert not list(victim.root.parent.rglob("escaped"))


def test_links_and_folders_that_stay_inside_are_shared(shared, clone):
    rule = shell("tree", "mkdir -p d/e d/f; seq 3000 >d/n; ln -s ../n d/e/link", outputs=["d"], tools=[])
    for project in clone(), clone():
        project.write({"rules/t.toml": rule})
        ran = project.build()
    assert ran == set()
    assert (project.root / "build/t/d/e/link").is_symlink()


def test_a_bomb_is_not_unpacked(shared, clone):
    bomb = bytes(objects.TEXT_LIMIT + 1)
    stated, unstated = (zstandard.ZstdCompressor(write_content_size=flag).compress(bomb) for flag in (1, 0))
    assert objects.decompress(stated, len(bomb)) == bomb
    clone().build()
    for frame in stated, unstated:
        assert objects.decompress(frame, objects.TEXT_LIMIT) is None
    for path in shared.glob("chunks/*"):
        path.write_bytes(bomb)
    victim = clone()
    with victim.open() as context:
        context.engine.deliver(context.project.target("t"))
    assert context.finish()["downloaded_bytes"] < 1 << 20
    assert victim.read("build/t/out") == chain_output("a")


@pytest.mark.parametrize("fault", [None, "403", "500", "drop", "down"])
@pytest.mark.parametrize("kind", ["http", "s3"])
def test_secrets_reach_no_message_record_or_stage(mock, clone, sign_as, monkeypatch, capsys, fault, kind):
    monkeypatch.setattr(link, "BACKOFF", ())
    url = mock.url.replace("//", "//me:hunter2@") + "/cache?signature=hunter2"
    settings = {"IPUBUILD_REMOTE": url if kind == "http" else "s3://bucket", "AWS_ENDPOINT_URL": mock.url}
    settings |= {"AWS_REGION": "r", "AWS_ACCESS_KEY_ID": "hunter2", "AWS_SECRET_ACCESS_KEY": "hunter2"}
    for name, value in (settings | {"IPUBUILD_REMOTE_TOKEN": "hunter2"}).items():
        monkeypatch.setenv(name, value)
    mock.fail(fault)
    project = clone()
    project.build()
    said = capsys.readouterr().err
    assert ("warning:" in said) == bool(fault)
    files = [path.read_bytes() for path in project.root.rglob("*") if path.is_file()]
    files += [objects.decompress(data, objects.TEXT_LIMIT) or data for data in mock.objects.values()]
    assert b"hunter2" not in b"".join([said.encode(), *files])


def test_a_stage_is_not_given_the_credentials(shared, clone, sign_as, monkeypatch):
    sign_as("ci")
    monkeypatch.setenv("IPUBUILD_REMOTE_TOKEN", "hunter2")
    project = clone()
    project.write({"nosy.py": "import os\ndef look() -> str:\n    return ' '.join(os.environ)"})
    project.build(Target("n", {"seen": Stage("n/look", "nosy:look")}))
    seen = set(project.read("build/n/seen").split())
    assert "PATH" in seen and not seen & {"IPUBUILD_REMOTE_TOKEN", "IPUBUILD_SIGNING_KEY", "IPUBUILD_REMOTE"}


def test_two_results_for_one_key_are_reported_and_never_mixed(shared, clone, capsys):
    first, second, third, fourth, fifth = projects = [clone() for _ in range(5)]
    for project in projects:
        project.write({"rules/t.toml": RANDOM})
    first.build()
    second.build(remote=False)
    assert "1 different" in second.task(sharing.push)
    assert "t/dice is not deterministic" in capsys.readouterr().err
    third.build()
    assert third.read("build/t/out") == first.read("build/t/out")
    for path in shared.glob("chunks/*"):
        path.unlink()
    assert fourth.build() == {"dice"}
    assert fifth.build() == set()
    assert fifth.read("build/t/out") == fourth.read("build/t/out")


def test_verdicts_differ_only_if_one_passed_and_one_that_knew_of_the_others_stands(shared, clone, capsys):
    first = clone().share("device", b"0.91", passed=False)
    record = clone().share("device", b"0.92", passed=False)
    assert not capsys.readouterr().err
    clone().share("device", b"0.99", passed=True, failures=(first.created, record.created))
    assert "device is flaky" in capsys.readouterr().err
    assert clone().take(record) == b"0.99"


def test_a_signed_record_answers_only_its_own_key(shared, clone):
    one, other = (clone().share(name, name.encode()) for name in ("one", "other"))
    assert unseal(seal(body_of(one), ""), one.key)
    assert unseal(seal(body_of(one), ""), other.key) is None
