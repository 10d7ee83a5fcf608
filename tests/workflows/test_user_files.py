"""Each file that users write is refused by name if it is nested too deeply, or is no file."""

import os
import socket
from pathlib import Path

import pytest

from ipubuild import cli
from ipubuild.core.errors import BuildError
from ipubuild.core.files import MAX_DEPTH
from ipubuild.core.rules.project import load_project
from ipubuild.core.store.policy import load_policy
from ipubuild.core.store.remote import signing
from ipubuild.core.store.remote.settings import load_settings
from ipubuild.core.tables import parse_json, read_toml
from ipubuild.ipu.models import rule, saved
from ipubuild.ipu.registration import Ipu

MLP = {"graph": "mlp", "precision": "fp8"}
NOBODY = "~nobody9/x"
DEEP = {
    "arrays": "x = " + "[" * 5000 + "]" * 5000,
    "arrays that parse": "x = " + "[" * 200 + "]" * 200,
    "inline tables": "x = " + "{a = " * 5000 + "1" + "}" * 5000,
    "dotted key": "a . 'b'.\"c\"." * 1000 + "a = 1",
    "dotted key that parses": "a." * 900 + "a = 1",
    "header": "[" + "a." * 5000 + "a]",
}
READERS = {
    "rules/t.toml": lambda root: load_project(root, {}, compilers=[Ipu()]).target("t"),
    "cache/policy.toml": load_policy,
    "rules/t.scales.json": lambda root: saved.scales(rule.parse("t", MLP, root)),
    "rules/t.recipe.json": lambda root: saved.recipe(rule.parse("t", MLP, root), None),
    "rules/t.revision.json": lambda root: saved.commit(
        rule.parse("t", MLP, root), rule.HubModel("a/b", "main")
    ),
    "keys/signing.key": lambda root: signing.generate(root / "keys/signing.key"),
}


def make_socket(path):
    with socket.socket(socket.AF_UNIX) as unix:
        unix.bind(path)


IMPOSTORS = {
    "fifo": os.mkfifo,
    "folder": os.mkdir,
    "socket": make_socket,
    "dangling link": lambda name: Path(name).symlink_to("nowhere"),
    "looping link": lambda name: Path(name).symlink_to(name),
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_toml_is_refused(tmp_path, kind):
    (tmp_path / "t.toml").write_text(DEEP[kind])
    with pytest.raises(BuildError, match=r"t\.toml is nested too deeply"):
        read_toml(tmp_path / "t.toml")


def test_json_may_be_nested_up_to_the_limit():
    assert parse_json(b"[" * MAX_DEPTH + b"]" * MAX_DEPTH, "t.json")
    for depth in MAX_DEPTH + 1, 5000:
        with pytest.raises(BuildError, match=r"t\.json is nested too deeply"):
            parse_json(b"[" * depth + b"]" * depth, "t.json")


@pytest.mark.parametrize("kind", IMPOSTORS)
@pytest.mark.parametrize("name", READERS)
def test_what_is_no_file_is_refused_by_name(tmp_path, monkeypatch, name, kind):
    monkeypatch.setattr(saved.hub, "resolve", lambda *_: "0" * 40)
    (path := tmp_path / name).parent.mkdir()
    monkeypatch.chdir(path.parent)  # A socket's path must be short.
    IMPOSTORS[kind](path.name)
    with pytest.raises(BuildError, match=f"{name} (cannot be read|holds no)|cannot read .*{name}"):
        READERS[name](tmp_path)


def test_a_rule_that_is_no_file_stops_no_other(chain):
    os.mkfifo(chain.root / "rules/pipe.toml")
    chain.write({"rules/deep.toml": DEEP["arrays"]})
    assert chain.doit("list", "--all").count("Broken: ") >= 2
    chain.doit("-c", "build", status=2)
    assert chain.ran() == {"upper", "twice"}


def test_a_key_may_come_through_a_pipe(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading):
        with os.fdopen(writing, "w") as pipe:
            pipe.write("ed25519-secret:" + "0" * 64)
        monkeypatch.setenv("IPUBUILD_SIGNING_KEY", f"/dev/fd/{reading}")
        assert signing.own_signer().public == signing.Signer(bytes(32)).public


def test_a_fifo_is_no_package(tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SystemExit):
        cli.main(["inspect", str(tmp_path / "pipe")])
    assert "pipe is a pipe" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "variables"),
    [
        (f'model = "{NOBODY}"', {}),
        (f'graph = "mlp"\nweights = "{NOBODY}"', {}),
        ('graph = "mlp"', {"state": NOBODY}),
        ('graph = "mlp"', {"mapping": NOBODY}),
        ('graph = "mlp"', {"recipe": NOBODY}),
    ],
)
def test_an_unknown_user_in_a_target_is_named(folder, setting, variables):
    folder.write({"rules/t.toml": f'precision = "fp16"\n{setting}'})
    with pytest.raises(BuildError, match="no home folder is known for ~nobody9"):
        load_project(folder.root, variables, compilers=[Ipu()]).target("t")
        saved.recipe(rule.parse("t", MLP, folder.root), variables.get("recipe"))


@pytest.mark.parametrize(
    "name", ["IPUBUILD_CACHE_DIR", "IPUBUILD_REMOTE", "IPUBUILD_SIGNING_KEY", "XDG_CONFIG_HOME"]
)
def test_an_unknown_user_in_the_environment_is_named(tmp_path, monkeypatch, name):
    monkeypatch.delenv("IPUBUILD_SIGNING_KEY", raising=False)
    monkeypatch.setenv(name, NOBODY)
    with pytest.raises(BuildError, match="no home folder is known for ~nobody9"):
        load_settings(load_policy(tmp_path), tmp_path)
        signing.own_signer()
