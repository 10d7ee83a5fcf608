"""Tools are on a command's PATH, and a named one is shared wherever it is installed."""

import hashlib
import json
import os
import shutil
import subprocess
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from projects import Folder, needs, shell

from ipubuild import BuildError


def install(sdk, text="1"):
    (sdk / "bin").mkdir(parents=True, exist_ok=True)
    (sdk / "bin/mycc").write_text('#!/bin/sh\ncat "$(dirname "$0")/../header"\n')
    (sdk / "bin/mycc").chmod(0o755)
    (sdk / "header").write_text(text)
    return sdk


def rule(script, tools='{ sdk = "~/sdk" }', more="", **settings):
    return {"rules/t.toml": shell("s", script, outputs=["o"], **settings) + f"tools = {tools}\n{more}"}


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("script", ["mycc >o", "{sdk}/bin/mycc >o", "cat $HEADER >o"])
def test_a_named_tool_is_shared_between_homes_until_it_differs(tmp_path, script, trace):
    def build(person, text):
        home = install(tmp_path / person / "sdk", text).parent
        folder = Folder(home / "project", rule(script, more='env = { HEADER = "{sdk}/header" }', trace=trace))
        folder.doit("build:t", HOME=str(home), IPUBUILD_REMOTE=str(tmp_path / "remote"))
        assert folder.read("build/t/o") == text
        return folder.ran()

    assert [build("a", "1"), build("b/c", "1"), build("d", "2"), build("a", "3")] == [
        {"s"},
        set(),
        {"s"},
        {"s"},
    ]


def test_only_what_is_read_in_a_named_tool_is_looked_at(folder, tmp_path):
    (install(tmp_path / "sdk") / "manual").write_text("")
    folder.write(rule("mycc >o; cat {sdk}/extra >>o; true", f'{{ sdk = "{tmp_path}/sdk" }}'))
    with folder.open() as context:
        context.engine.deliver(context.project.target("t"))
        seen = context.engine.workspace.hasher.stamps
    assert f"{tmp_path}/sdk/header" in seen and f"{tmp_path}/sdk/manual" not in seen
    (tmp_path / "sdk/extra").write_text("!")
    assert folder.build() and folder.read("build/t/o") == "1!"


def test_a_server_may_read_all_of_a_named_tool(folder, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    sdk = install(tmp_path / "sdk")
    folder.write(rule(f"true <>{tmp_path}/pipe; touch o", f'{{ sdk = "{sdk}" }}', network=True))
    assert [folder.build(), folder.build()] == [{"s"}, set()]
    install(sdk, "2")
    assert folder.build() == {"s"}


@pytest.mark.parametrize("tools", ['["SDK"]', '["SDK/bin"]', '["SDK/bin/mycc"]', '{ cc = "SDK/bin/mycc" }'])
def test_every_tool_is_on_the_path_ahead_of_the_users_own(folder, tmp_path, monkeypatch, tools):
    monkeypatch.setenv("PATH", f"{install(tmp_path / 'other', 'other')}/bin:{os.environ['PATH']}")
    tools = tools.replace("SDK", str(install(tmp_path / "sdk")))
    folder.write(rule("mycc >o", tools))
    assert folder.build() and folder.read("build/t/o") == "1"
    folder.write({"rules/t.toml": f'[stage.s]\nrun = ["mycc"]\npool = "verdict"\ntools = {tools}'})
    assert "t/s: passed\n1" in folder.doit("build:t")


def test_a_program_may_be_named_by_its_tool_and_a_value_stays_text(folder, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "say").symlink_to(shutil.which("sh"))
    text = f"""
        variables = {{ text = "", t = "{tools}" }}
        [stage.s]
        run = ["{{t}}/say", "-c", 'echo "$@" >o', "-", "{{{{t}}}}", "{{text}}"]
        tools = {{ t = "{{t}}" }}
        outputs = ["o"]
    """
    folder.write({"rules/t.toml": text})
    folder.doit("build:t", "text={t}")
    assert folder.read("build/t/o") == "{t} {t}\n"


def test_a_program_that_only_the_user_has_gets_the_line_to_add(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{install(tmp_path / 'sdk')}/bin:{os.environ['PATH']}")
    folder.write(rule("mycc >o", "[]"))
    with pytest.raises(BuildError, match=r'Add: tools = \["mycc"\]'):
        folder.build()


@pytest.fixture
def registry(tmp_path):
    """Serves the crate `answer`, and gives the settings that make it cargo's mirror."""
    top, crate = tmp_path / "registry", tmp_path / "answer-1.0.0"
    files = {
        "Cargo.toml": '[package]\nname = "answer"\nversion = "1.0.0"',
        "src/lib.rs": "pub const N: u8 = 42;",
    }
    Folder(crate, files)
    (top / "an/sw").mkdir(parents=True)
    with tarfile.open(top / "answer.crate", "w:gz") as archive:
        archive.add(crate, crate.name)
    digest = hashlib.sha256((top / "answer.crate").read_bytes()).hexdigest()
    entry = {"name": "answer", "vers": "1.0.0", "deps": [], "cksum": digest, "features": {}}
    (top / "an/sw/answer").write_text(json.dumps(entry) + "\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=top)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        (top / "config.json").write_text(json.dumps({"dl": url + "/{crate}.crate"}))
        threading.Thread(target=server.serve_forever).start()
        yield f'[source.crates-io]\nreplace-with = "own"\n[source.own]\nregistry = "sparse+{url}/"\n'
        server.shutdown()


@needs("cargo", "rustup")
@pytest.mark.parametrize("run", [["cargo", "build", "--offline"], ["sh", "-c", "cargo build --offline"]])
def test_cargo_through_rustup_finds_the_registry_in_each_home(tmp_path, registry, run):
    rustup = subprocess.check_output(["rustup", "show", "home"], text=True).strip()
    text = shell("s", "", run=run, inputs=["Cargo.*", "src"], scratch="target", outputs=["target/debug/p"])
    files = {
        "rules/t.toml": text + ('tools = ["cargo"]' if run[0] == "sh" else ""),
        "Cargo.toml": '[package]\nname = "p"\nedition = "2021"\n[dependencies]\nanswer = "1"',
        "src/main.rs": 'fn main() { print!("{}", answer::N); }',
    }

    def build(home):
        folder = Folder(home / "project", files | {"../.cargo/config.toml": registry})
        shutil.copytree(Path(shutil.which("rustup")).parent, home / ".cargo/bin", symlinks=True)
        settings = Path(rustup, "settings.toml").read_text().partition("[overrides]")[0]
        folder.write({"../.rustup/settings.toml": f'{settings}[overrides]\n"{home}/other" = "nightly"\n'})
        (home / ".rustup/toolchains").symlink_to(f"{rustup}/toolchains")
        own = {
            "HOME": str(home),
            "PATH": f"{home}/.cargo/bin:/usr/bin:/bin",
            "CARGO_HOME": "",
            "RUSTUP_HOME": "",
        }
        subprocess.run(["cargo", "fetch"], cwd=folder.root, env=own | {"no_proxy": "*"}, check=True)
        if home.name == "b":  # As CI restores it.
            shutil.rmtree(home / ".cargo/registry/src")
            folder.write({"src/main.rs": files["src/main.rs"] + " "})
        said = folder.doit("build:t", IPUBUILD_REMOTE=str(tmp_path / "remote"), **own)
        assert "warning" not in said.replace("warning: no edition", "")
        assert subprocess.check_output([folder.root / "build/t/target/debug/p"]) == b"42"
        return folder, own

    first, own = build(tmp_path / "a")
    with (tmp_path / "registry/an/sw/answer").open("a") as index:
        index.write(json.dumps({"name": "answer", "vers": "2.0.0", "deps": [], "cksum": "0", "features": {}}))
    assert first.ran() and build(tmp_path / "b")[0].ran() and not build(tmp_path / "c")[0].ran()
    first.write({"src/main.rs": "fn main() {}"})
    said = first.doit("build:t", **own)
    assert "Compiling p " in said and "Compiling answer" not in said


@needs("cargo", "rustup")
def test_untraced_rustup_gets_the_lines_to_add(folder):
    folder.write({"rules/t.toml": shell("s", "", run=["cargo", "--version"], outputs=["o"], trace=False)})
    with pytest.raises(BuildError, match="rustc --print sysroot"):
        folder.build()
