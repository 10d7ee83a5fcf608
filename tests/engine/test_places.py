"""A stage runs at one real path, with one time on its inputs, whether or not namespaces are allowed."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
from projects import Folder, needs, shell, wait_until

from ipubuild import Stage, Target

ZIG = Path(find_spec("ziglang").origin).with_name("zig")
CMAKE = {
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.16)\nproject(x C)\nadd_executable(m m.c)\n",
    "m.c": "const char *f = __FILE__, *t = __TIMESTAMP__; int main(void) {}\n",
}
CARGO = {
    "Cargo.toml": '[package]\nname = "m"\nversion = "0.1.0"\nedition = "2021"\n',
    "src/main.rs": 'fn main() { println!("{}", env!("CARGO_MANIFEST_DIR")); }\n',
}
RUSTUP_HOME = os.environ.get("RUSTUP_HOME", Path.home() / ".rustup")
RUST = f"export PATH={Path.home()}/.cargo/bin:$PATH RUSTUP_HOME={RUSTUP_HOME}"
has_rust = pytest.mark.skipif(not (Path.home() / ".cargo/bin/cargo").exists(), reason="needs cargo")
can_mount = not subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode
needs_namespaces = pytest.mark.skipif(not can_mount, reason="needs user namespaces")
TOOLS = [
    pytest.param(
        "cmake -B b -DCMAKE_BUILD_TYPE=Debug && make -sC b && cp b/m $0", CMAKE, marks=needs("cmake")
    ),
    pytest.param(f"{RUST}; cargo build --offline && cp target/debug/m $0", CARGO, marks=has_rust),
    pytest.param("tar cf $0 d", {"d/a": "a", "d/e/b": "b"}),
    pytest.param(f"{ZIG} clang -x c-header p.h -o $0", {"p.h": "int f(void);"}),
    pytest.param("mkdir -p c/x; cd c/x; echo $HOME $TMPDIR $(pwd -P) >$OLDPWD/$0", {}),
]


@pytest.fixture
def output():
    """A name that no other test has, and so a place that no other test wants."""
    return f"o{os.urandom(8).hex()}"


def project(top, script, output, files=(), **settings):
    inputs = sorted({name.partition("/")[0] for name in files})
    rule = shell("s", "", run=["sh", "-c", script, output], inputs=inputs, outputs=[output], **settings)
    return Folder(top, {"rules/t.toml": rule, **dict(files)})


@contextmanager
def occupied(tmp_path, output):
    """Another build's stage has the place meanwhile."""
    script = f"touch {tmp_path}/in; until [ -e {tmp_path}/out ]; do sleep 0.01; done; echo first >$0"
    first = project(tmp_path / "occupant", script, output, trace=False)
    with first.start("build:t"):
        try:
            wait_until((tmp_path / "in").exists)
            yield
        finally:
            (tmp_path / "out").touch()
    assert first.read(f"build/t/{output}") == "first\n"


@pytest.mark.parametrize("script, files", TOOLS, ids=["cmake", "cargo", "tar", "header", "folders"])
def test_two_checkouts_give_the_same_bytes(tmp_path, output, script, files):
    plain, mounted = (project(tmp_path / name, script, output, files, scratch="c") for name in ("a", "b/c"))
    for name in files:
        os.utime(plain.root / name, (1e9, 1e9))
    assert "warning" not in plain.restricted("unshare", "build:t", TMPDIR=str(tmp_path), TZ="Asia/Tokyo")
    time.sleep(1.1)
    if can_mount:
        with occupied(tmp_path, output):
            assert "wait" not in mounted.doit("build:t")
    else:
        mounted.doit("build:t")
    assert len({(each.root / "build/t" / output).read_bytes() for each in (plain, mounted)}) == 1
    assert not mounted.build()


def test_without_namespaces_the_second_build_waits(tmp_path, output):
    second = project(tmp_path / "second", "ls >$0", output)
    with occupied(tmp_path, output):
        build = second.restricted("unshare", "build:t", wait=False)
        assert "wait  t/s: for the folder /tmp/ipubuild-stage-" in build.stdout.readline()
    assert (build.communicate(timeout=60), build.returncode)[1] == 0
    assert second.read(f"build/t/{output}") == f"{output}\n"


@needs_namespaces
@pytest.mark.parametrize("trace", [True, False])
def test_no_server_is_shown_another_build_s_folder(tmp_path, output, trace):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import os, socket; socket.create_connection({server.getsockname()}).send(os.getcwdb())"
        script = (
            f"echo second >$0; {sys.executable} -ISB ask.py; until [ -e {tmp_path}/seen ]; do sleep .01; done"
        )
        second = project(tmp_path / "p", script, output, {"ask.py": code}, network=True, trace=trace)
        with occupied(tmp_path, output):
            build = second.start("build:t")
            assert any("wait  t/s: for the folder" in line for line in build.stdout)
        with server.accept()[0] as asker:
            seen = Path(asker.recv(999).decode(), output).read_text()
        (tmp_path / "seen").touch()
    assert (build.communicate(timeout=60), build.returncode, seen)[1:] == (0, "second\n")


@needs_namespaces
def test_a_mount_outlasts_the_first_occupant_and_the_place_then_goes(tmp_path, output):
    script = f"touch {tmp_path}/second; until [ -e {tmp_path}/last ]; do sleep 0.01; done"
    second = project(tmp_path / "p", f"{script}; echo $PWD >$PWD/$0; ln -s $PWD/x c/l", output, scratch="c")
    with occupied(tmp_path, output):
        build = second.start("build:t")
        wait_until((tmp_path / "second").exists)
    (tmp_path / "last").touch()
    assert (build.communicate(timeout=60), build.returncode)[1] == 0
    assert not Path(second.read(f"build/t/{output}").strip()).parent.exists()


def test_what_a_killed_run_left_in_its_place_is_not_seen(tmp_path, output):
    folder = project(tmp_path / "p", "(pwd; ls) >$0", output)
    folder.build()
    before = folder.read(f"build/t/{output}")
    (work := Path(before.split()[0])).mkdir(parents=True)
    (work / "left").touch()
    folder.build(always=True)
    assert folder.read(f"build/t/{output}") == before and not work.parent.exists()


@needs("make")
def test_make_regenerates_no_shipped_file(tmp_path, output):
    files = {"v/Makefile": "p.c: p.y\n\techo regenerated >p.c\n", "v/p.c": "shipped", "v/p.y": ""}
    folder = project(tmp_path / "p", "make -sC v; cp v/p.c $0", output, files)
    folder.build()
    assert folder.read(f"build/t/{output}") == "shipped"


def test_a_precompiled_header_serves_later_stages_and_builds(folder):
    rule = shell("pch", f"{ZIG} clang -x c-header p.h -o p.pch", inputs=["p.h"], outputs=["p.pch"])
    use = {"foreach": "*.c", "inputs": ["p.h"], "needs": ["pch"], "outputs": ["{stem}.s"]}
    rule += shell("s", f"{ZIG} clang -include-pch p.pch -S {{file}}", **use)
    folder.write({"rules/t.toml": rule, "p.h": "#define N 1234\n", "a.c": "int a = N;", "b.c": "int b = N;"})
    folder.restricted("unshare", "build:t")
    folder.write({"b.c": "int c = N;"})
    assert folder.build() == {"s/b.c"} and "1234" in folder.read("build/t/b.s")


@needs("cmake")
def test_one_stage_may_configure_and_another_build(folder):
    rule = shell("configure", "cmake -B b", inputs=[*CMAKE], outputs=["b"])
    rule += shell("s", "cmake --build b && cp b/m m", inputs=[*CMAKE], needs=["configure"], outputs=["m"])
    folder.write({"rules/t.toml": rule, **CMAKE})
    folder.build()
    folder.write({"m.c": "int main(void) { return 7; }"})
    folder.build()
    assert subprocess.run([folder.root / "build/t/m"]).returncode == 7


def test_a_function_has_a_fixed_place_and_dated_inputs_too(tmp_path):
    work = """
        import os, pathlib
        def first() -> str: return "text"
        def run(file: pathlib.Path) -> str: return f"{os.getcwd()} {file} {file.stat().st_mtime}"
    """
    target = Target("t", {"o": Stage("t/s", "work:run", {"file": Stage("t/first", "work:first")})})
    folders = [Folder(tmp_path / name, {"work.py": work}) for name in "ab"]
    for folder in folders:
        folder.build(target)
    assert folders[0].read("build/t/o") == folders[1].read("build/t/o")
    assert folders[0].read("build/t/o").endswith(" 946684800.0")


def test_a_script_may_name_an_interpreter_that_an_earlier_stage_made(folder):
    make = 'cp /bin/sh shell; printf "#!$PWD/shell\\necho ran" >script; chmod +x script'
    rule = shell("make", make, outputs=["shell", "script"])
    folder.write({"rules/t.toml": rule + shell("s", "./script >o", needs=["make"], outputs=["o"])})
    assert [len(folder.build()), len(folder.build()), folder.read("build/t/o")] == [2, 0, "ran\n"]
