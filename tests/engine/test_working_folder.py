"""What a command finds in and around its folder, and what may come out of it."""

import errno
import os
import shutil

import pytest
from projects import Folder, shape, shell

from ipubuild import BuildError, Stage, Target
from ipubuild.core.store.disk import remove


def build(folder, script, before="", **settings):
    folder.write({"rules/t.toml": before + shell("s", script, **{"outputs": ["o"]} | settings)})
    return folder.build()


@pytest.mark.parametrize("start", [".", "state", "$HOME"])
@pytest.mark.parametrize("temporary", ["", "tmp"])
def test_a_search_upward_finds_nothing_of_the_project(folder, monkeypatch, start, temporary):
    folder.write({"marker": "", "tmp/keep": ""})
    monkeypatch.setenv("TMPDIR", temporary and str(folder.root / temporary))
    script = f'(cd -P {start}; until [ "$PWD" = / ]; do ls marker; cd -P ..; done; true) >o'
    build(folder, script, scratch="state")
    assert folder.read("build/t/o") == ""


def test_the_policy_moves_the_folder_but_not_into_the_project(folder, tmp_path):
    folder.write({"cache/policy.toml": 'work = "../disk/new"'})
    build(folder, "pwd -P >o")
    assert folder.read("build/t/o").startswith(f"{tmp_path}/disk/new/")
    assert not list((tmp_path / "disk/new").iterdir())
    folder.write({"cache/policy.toml": 'work = "here"'})
    with pytest.raises(BuildError, match="work must name a folder outside the project"):
        folder.build()


@pytest.mark.new_processes
def test_modes_are_the_same_under_any_umask(folder):
    folder.write({"src/a": "", "src/b": ""})
    (folder.root / "src/b").chmod(0o700)
    usual = os.umask(0o077)
    try:
        script = "touch new; stat -Lc %a . src src/a src/b out new state $HOME | xargs >out/o"
        build(folder, script, inputs=["src"], outputs=["out/o"], scratch="state")
    finally:
        os.umask(usual)
    assert folder.read("build/t/out/o") == "755 755 644 755 755 644 755 755\n"


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@pytest.mark.parametrize(
    "run",
    [
        ["cc", "-g", "-c", "src/a.c", "-o", "o"],
        ["sh", "-c", "top=$PWD; cd src; cc -g -c a.c; cd ..; mv src/a.o $top/o"],
    ],
)
def test_debug_information_is_the_same_in_every_checkout(tmp_path, run):
    folders = [Folder(tmp_path / name, {"src/a.c": "int a;"}) for name in ("one", "other")]
    for folder in folders:
        build(folder, "", run=run, inputs=["src"])
    assert shape(folders[0].root / "build/t") == shape(folders[1].root / "build/t")


@pytest.mark.parametrize(
    "made, settings, message",
    [
        ("echo other >a", {"inputs": ["a"]}, "overlap at a"),
        ("mkdir a; touch a/b", {"inputs": ["a"]}, "overlap at a/b"),
        ("ln -s elsewhere d", {"inputs": ["d"]}, "overlap at d/f"),
        ("mkdir a; touch a/b", {"scratch": "a"}, "a/b is a needed stage's output, and overlaps the scratch"),
        ("touch a", {"inputs": ["d"], "scratch": "d"}, "d/f is an input, and overlaps the scratch"),
    ],
)
def test_overlaps_are_refused(folder, made, settings, message):
    folder.write({"a": "text", "d/f": ""})
    first = shell("first", made, outputs=["d" if "ln" in made else "a"])
    with pytest.raises(BuildError, match=message):
        build(folder, "touch o", first, needs=["first"], **settings)


def test_links_stay_links(folder, tmp_path):
    script = f"mkdir d; touch f; ln -s f near; ln -s ../f d/up; ln -s $PWD/f d/whole; ln -s {tmp_path} far"
    build(folder, script + "; ln -s nothing broken", outputs=["d", "f", "near", "far", "broken"])
    links = {name: entry for name, entry in shape(folder.root / "build/t").items() if isinstance(entry, str)}
    assert links == {
        "near": "f",
        "d/up": "../f",
        "d/whole": "../f",
        "far": str(tmp_path),
        "broken": "nothing",
    }


def test_a_function_keeps_its_own_link_and_may_name_a_file_by_another(folder, tmp_path):
    work = f"""
        from pathlib import Path
        def run() -> dict[str, Path]:
            Path("own").symlink_to("{tmp_path}/file")
            return {{"own": Path("own"), "found": Path("{tmp_path}/link")}}
    """
    folder.write({"work.py": work, "../file": "text"})
    (tmp_path / "link").symlink_to("file")
    folder.build(Target("t", Stage("s", "work:run", split=True)))
    assert shape(folder.root / "build/t") == {"own": f"{tmp_path}/file", "found": (b"text", False)}


def test_what_an_outside_link_leads_to_is_keyed_and_the_link_is_never_shared(folder, tmp_path, monkeypatch):
    (remote := tmp_path / "remote").mkdir()
    monkeypatch.setenv("IPUBUILD_REMOTE", str(remote))
    first = shell("first", f"ln -s {tmp_path}/outside link", outputs=["link"], tools=[])
    for text in "old", "new":
        (tmp_path / "outside").write_text(text)
        build(folder, "cat link >o", first, needs=["first"], shared=False)
        assert folder.read("build/t/o") == text
    folder.doit("cache:push")
    assert not list(remote.glob("*/results/*"))


@pytest.mark.parametrize(
    "script, output, message",
    [
        ("ln -s ../../x o", "o", "outside the stage's folder"),
        ("mkdir -p o/a; ln -s .. o/a/up; ln -s a/up/../.. o/out", "o", "outside the stage's folder"),
        ("ln -s $TMPDIR o", "o", "outside the stage's folder"),
        ("rmdir d; ln -s /etc d", "d/passwd", "behind a link that leads out"),
        ("mkfifo o", "o", "neither a file nor a folder"),
        ("mkdir -p o/" + "a/" * 600, "o", "a path of more than 1024 bytes"),
    ],
    ids=["climbing", "by another link", "temporary", "behind a link", "fifo", "deep"],
)
def test_an_output_that_cannot_be_kept_is_refused(folder, script, output, message):
    with pytest.raises(BuildError, match=message):
        build(folder, script, outputs=[output])


@pytest.mark.parametrize(
    "pattern, names",
    [
        ("src/**/*", "src/a.c src/in/b.c src/lib/l.c"),
        ("src/**/*.c", "src/a.c src/in/b.c src/lib/l.c"),
        ("**/b.c", "src/in/b.c"),
        ("s*/*/", "src/in/b.c src/lib/l.c"),
        ("./src/**", "src/a.c src/in/b.c src/lib/l.c"),
        ("./src", "src/.x src/a.c src/in/.h.c src/in/b.c src/lib/l.c"),
        ("src/i?/.*", "src/in/.h.c"),
        ("src/[a].c", "src/a.c"),
    ],
)
def test_a_glob_follows_links_but_not_round_a_loop(folder, pattern, names):
    folder.write(
        dict.fromkeys(["src/a.c", "src/.x", "src/in/b.c", "src/in/.h.c", "../lib/l.c", "build/b.c"], "")
    )
    for name, target in {
        "up": "..",
        "self": ".",
        "in/back": "..",
        "lib": "../../lib",
        "out": "../build",
    }.items():
        (folder.root / "src" / name).symlink_to(target)
    build(folder, "find src -type f | LC_ALL=C sort | xargs >o", inputs=[pattern])
    assert folder.read("build/t/o") == f"{names}\n"


@pytest.mark.parametrize("settings", [{"inputs": ["src/**/*.c"]}, {"inputs": ["src"]}, {"tools": ["src"]}])
def test_a_folder_that_cannot_be_read_is_an_error(folder, monkeypatch, settings):
    """Root can read any folder, so the refusal is feigned."""
    folder.write({"src/a.c": "", "src/closed/b.c": ""})
    scandir = os.scandir

    def refusing(path):
        if str(path).endswith("/closed"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(BuildError, match="t/s: Cannot read src/closed: Permission denied"):
        build(folder, "touch o", **settings)


@pytest.mark.parametrize("tool", ["./sdk", "./sdk/cc"])
def test_a_tool_counts_by_its_real_name_and_its_mode(folder, tool):
    rule = shell("s", "touch o", outputs=["o"], tools=[tool])
    folder.write({"sdk/arm": "", "sdk/x86": "", "rules/t.toml": rule})
    for name in "arm", "x86":
        remove(folder.root / "sdk/cc")
        (folder.root / "sdk/cc").symlink_to(name)
        assert folder.build() == {"s"}
    (folder.root / "sdk/x86").chmod(0o755)
    assert folder.build() == {"s"}
    (folder.root / "sdk/empty").mkdir()
    assert folder.build() == ({"s"} if tool == "./sdk" else set())


def test_every_change_of_shape_gives_a_clean_delivery(folder):
    scripts = ["touch o", "mkdir o", "mkdir -p o/a", "mkdir -p o/a; touch o/a/f", "ln -s a o"]
    scripts += ["mkdir -p o/b; touch o/b/f; ln -s b o/a", "mkdir -p o/a o/b; touch o/a/f o/b/f"]
    clean = {}
    for script in scripts:
        remove(folder.root / "build")
        build(folder, script)
        clean[script] = shape(folder.root / "build/t")
    for script in (each for first in scripts for second in scripts for each in (first, second)):
        build(folder, script)
        assert shape(folder.root / "build/t") == clean[script]


def test_folders_of_any_depth_are_cleared_away(folder, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.setenv("TMPDIR", str(work))
    deep = "mkdir -p " + "a/" * 3000
    build(folder, f"touch o; {deep}; chmod 0 a/a; cd state; {deep}", scratch="state")
    os.system(f"cd {folder.store}/sessions && mkdir dead && cd dead && {deep}")
    folder.write({"cache/policy.toml": "pool.scratch.size = '0 B'"})
    folder.doit("cache:stats", "cache:gc")
    assert not [*work.iterdir(), *folder.store.glob("sessions/*"), *folder.store.glob("scratch/*")]


def test_only_a_fault_of_the_store_is_blamed_on_it(chain, tmp_path):
    chain.write({"../file": "", "cache/policy.toml": 'work = "../file/below"'})
    with pytest.raises(BuildError, match=r"^t/upper: Cannot make a folder for stages in .*file/below"):
        chain.build()
    chain.write({"cache/policy.toml": "", "cache/store/v1/blobs": ""})
    with pytest.raises(BuildError, match=r"^t/upper: Cannot write to the store"):
        chain.build()


def test_names_that_are_not_utf_8_are_delivered(tmp_path):
    folder = Folder(tmp_path / "caf\udce9", {"src/\udcff": "text"})
    rule = shell("s", "cp -r src o; ln -s src/* o/link", inputs=["src/*"], outputs=["o"], scratch="state")
    folder.write({"rules/\udcfe.toml": rule})
    folder.doit("build")
    assert shape(folder.root / "build/\udcfe/o") == {"\udcff": (b"text", False), "link": "src/\udcff"}
