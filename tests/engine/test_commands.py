import errno
import os
import random
import shutil
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from projects import CHAIN, Folder, chain_output, shell

from ipubuild import BuildError
from ipubuild.core.key import content
from ipubuild.core.store.streams import LARGE


def test_only_what_changed_runs(chain):
    assert chain.build() == {"upper", "twice"}
    assert chain.read("build/t/out") == chain_output("a")
    assert not (chain.root / "build/t/upper").exists()
    (chain.root / "in.txt").touch()
    assert chain.build() == set()
    chain.write({"in.txt": "A"})
    assert chain.build() == {"upper"}
    assert chain.reason("upper") == "file changed: in.txt"
    chain.write({"in.txt": "b"})
    assert chain.build() == {"upper", "twice"}
    chain.write({"in.txt": "a"})
    assert chain.build() == set()
    assert chain.read("build/t/out") == chain_output("a")


def test_a_rule_saved_otherwise_is_the_same_rule(chain):
    chain.build()
    text = "\ufeff# A comment.\n" + CHAIN.replace(" = ", "  =  ")
    (chain.root / "rules/t.toml").write_bytes(text.replace("\n", "\r\n").encode())
    assert chain.build() == set()


def test_a_moved_checkout_runs_nothing(chain, tmp_path):
    chain.build()
    moved = Folder(chain.root.rename(tmp_path / "another name"))
    assert moved.build() == set()


def test_an_edit_that_keeps_size_and_mtime_is_seen(chain):
    file = chain.root / "in.txt"
    time.sleep(0.06)  # So that its digest is remembered.
    chain.build()
    before = file.stat()
    for text in "bcd":
        file.write_text(text)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        chain.build()
        assert chain.read("build/t/out") == chain_output(text)


def test_an_edit_while_a_command_runs_cannot_reach_its_result(folder):
    script = f"printf new >{folder.root}/in.txt; cp in.txt out"
    folder.write({"rules/t.toml": shell("s", script, inputs=["in.txt"], outputs=["out"]), "in.txt": "old"})
    folder.build()
    assert folder.read("build/t/out") == "old"
    assert folder.build() == {"s"}
    assert folder.read("build/t/out") == "new"


def test_the_content_of_the_program_and_its_tools_is_in_the_key(folder, tmp_path, monkeypatch):
    tools = Folder(tmp_path / "tools", {"bin/tool": "#!/bin/sh\necho 1 >out", "sdk/lib/a": "1"})
    (tools.root / "bin/tool").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools.root}/bin:{os.environ['PATH']}")
    folder.write({"rules/t.toml": shell("s", "", run=["tool"], outputs=["out"], tools=[f"{tools.root}/sdk"])})
    folder.build()
    tools.write({"bin/tool": "#!/bin/sh\necho 2 >out"})
    assert folder.build() == {"s"}
    assert "tool changed: tool" in folder.reason("s")
    tools.write({"sdk/lib/a": "2"})
    assert folder.build() == {"s"}
    assert "tool changed: sdk" in folder.reason("s")
    elsewhere = shutil.copytree(tools.root / "bin", tmp_path / "elsewhere")
    monkeypatch.setenv("PATH", str(elsewhere))
    assert folder.build() == set()


def test_a_stage_is_shared_unless_it_says_otherwise(folder):
    rule = shell("private", "touch a", outputs=["a"], shared=False) + shell(
        "public", "touch b", outputs=["b"]
    )
    folder.write({"rules/t.toml": rule})
    with folder.open() as context:
        stage = context.project.target("t").stage
        assert [context.engine.ensure(stage(name)).record.shared for name in ("private", "public")] == [
            False,
            True,
        ]


def test_an_undeclared_file_is_absent_and_named(folder):
    folder.write({"rules/t.toml": shell("s", "cat src/a.h >out", outputs=["out"]), "src/a.h": ""})
    with pytest.raises(BuildError, match=r"The project has src/a\.h, but inputs does not list it"):
        folder.build()


def test_only_declared_variables_arrive_and_their_values_are_not_stored(folder, monkeypatch):
    folder.write(
        {"rules/t.toml": shell("s", 'echo "${#SEEN} ${#UNSEEN}" >out', outputs=["out"], env=["SEEN"])}
    )
    monkeypatch.setenv("SEEN", "secret")
    monkeypatch.setenv("UNSEEN", "x")
    folder.build()
    assert folder.read("build/t/out") == "6 0\n"
    monkeypatch.setenv("UNSEEN", "y")
    assert folder.build() == set()
    monkeypatch.setenv("SEEN", "other")
    assert folder.build() == {"s"}
    assert folder.reason("s") == "environment changed: SEEN"
    assert not any(b"secret" in file.read_bytes() for file in folder.store.glob("records/*/*"))


def test_folders_links_and_executable_bits_survive(folder):
    script = (
        "mkdir -p d/empty d/bin; printf '#!/bin/sh\\necho hi' >d/bin/x; chmod +x d/bin/x; ln -s bin/x d/link"
    )
    rule = shell("make", script, outputs=["d"])
    rule += shell("use", "d/link >said; cp -a d copy", needs=["make"], outputs=["said", "copy"])
    folder.write({"rules/t.toml": rule})
    for expected in {"make", "use"}, set():
        shutil.rmtree(folder.root / "build", ignore_errors=True)
        assert folder.build() == expected
        copy = folder.root / "build/t/copy"
        assert folder.read("build/t/said") == "hi\n"
        assert (copy / "empty").is_dir() and (copy / "link").is_symlink()
        assert (copy / "bin/x").stat().st_mode & stat.S_IXUSR


@pytest.mark.parametrize(
    "script, message",
    [
        ("echo half >out; echo the cause; exit 3", r"(?s)t/s: .* status 3.*\nthe cause"),
        ("echo half >out; kill -9 $$", "killed by signal 9.*memory"),
        ("true", "did not write its output out"),
    ],
)
def test_only_a_clean_finish_with_every_output_is_kept(folder, script, message):
    folder.write({"rules/t.toml": shell("s", script, outputs=["out"])})
    with pytest.raises(BuildError, match=message):
        folder.build()
    assert folder.rows["s"]["outcome"] == "failed"
    assert not list(folder.store.glob("records/*/*"))
    assert not (folder.root / "build").exists()


def test_a_failure_leaves_no_blob_behind(chain):
    chain.build()
    before = chain.blobs()
    chain.write({"rules/u.toml": shell("s", "seq 9000 >a", outputs=["a", "b"])})
    with pytest.raises(BuildError):
        chain.build("u")
    assert chain.blobs() == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: file.unlink(),
        lambda file: file.write_text(file.read_text().swapcase()),
        lambda file: file.chmod(0o755),
        lambda file: (file.unlink(), file.mkdir()),
    ],
)
def test_a_spoilt_output_is_repaired_and_never_reaches_the_store(chain, spoil):
    chain.build()
    spoil(chain.root / "build/t/out")
    assert chain.build() == set()
    assert chain.read("build/t/out") == chain_output("a")
    assert not os.access(chain.root / "build/t/out", os.X_OK)


def test_an_output_that_is_no_longer_made_goes_and_other_files_stay(chain):
    chain.build()
    shutil.rmtree(chain.root / "cache")
    chain.write({"rules/t.toml": shell("s", "touch new", outputs=["new"]), "build/t/mine": ""})
    chain.build()
    assert sorted(path.name for path in chain.root.glob("build/t/*")) == ["mine", "new"]


def test_scratch_lasts_unless_a_run_is_killed_or_forced(folder):
    script = "echo >>state/runs; grep -q die in.txt && kill -9 $$; wc -l <state/runs >out"
    folder.write({"rules/t.toml": shell("s", script, inputs=["in.txt"], outputs=["out"], scratch="state")})

    def runs(text, **options):
        folder.write({"in.txt": text})
        folder.build(**options)
        return int(folder.read("build/t/out"))

    assert [runs("a"), runs("b")] == [1, 2]
    with pytest.raises(BuildError):
        runs("die")
    assert [runs("c"), runs("d"), runs("e", always=True)] == [1, 2, 1]


def test_large_outputs_share_no_file_with_anything_that_can_change(folder):
    data = random.Random(0).randbytes(LARGE + 1)
    (folder.root / "big").write_bytes(data)
    script = "tr a b <big >own; tr a c <big >state/kept; ln state/kept hard"
    outputs = ["own", "hard", "state/kept"]
    folder.write({"rules/t.toml": shell("s", script, inputs=["big"], outputs=outputs, scratch="state")})
    folder.build()
    assert [blob.stat().st_nlink for blob in folder.blobs()] == [1, 1]
    for name, letter in zip(outputs, (b"b", b"c", b"c"), strict=True):
        assert (folder.root / "build/t" / name).read_bytes() == data.replace(b"a", letter)


def test_a_verdict_is_kept_for_the_bytes_that_it_judged(chain):
    chain.write({"rules/device.toml": shell("test", "grep ^A out", targets=["t"], pool="verdict")})
    assert chain.build("device") == {"upper", "twice", "test"}
    chain.write({"in.txt": "A"})
    assert chain.build("device") == {"upper"}
    chain.write({"in.txt": "b"})
    for outcome in "ran", "local":
        with pytest.raises(BuildError, match="device/test: FAILED"):
            chain.build("device")
        assert (chain.rows["test"]["outcome"], chain.rows["test"]["passed"]) == (outcome, False)


def test_a_test_that_cannot_start_gives_no_verdict(folder):
    folder.write({"rules/t.toml": shell("s", "no-such-program", pool="verdict")})
    with pytest.raises(BuildError, match="status 127"):
        folder.build()
    assert not list(folder.store.glob("records/*/*"))


def test_an_exclusive_resource_is_held_across_stores(tmp_path):
    script = f"mkdir {tmp_path}/card && sleep 0.1 && rmdir {tmp_path}/card"
    rule = shell("s", script, pool="verdict", exclusive="test-card")
    folders = [Folder(tmp_path / name, {"rules/t.toml": rule}) for name in "abc"]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(Folder.build, folders)) == 3 * [{"s"}]


def test_racing_builds_run_a_stage_once_and_agree(tmp_path):
    rule = shell("s", "sleep 0.1; od -N8 /dev/urandom | tee a >b", outputs=["a", "b"])
    folders = [Folder(tmp_path / name, {"rules/t.toml": rule}) for name in "abc"]
    start = threading.Barrier(3)

    def build(folder):
        start.wait()
        return len(folder.build(store=tmp_path / "store"))

    with ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(build, folders)) == 1
    assert len({folder.read(f"build/t/{name}") for folder in folders for name in "ab"}) == 1


def test_differing_results_for_one_key_are_reported(folder, capsys):
    folder.write({"rules/t.toml": shell("s", "od -N8 /dev/urandom >out", outputs=["out"])})
    folder.build()
    folder.build(always=True)
    assert "t/s is not deterministic" in capsys.readouterr().err


@pytest.mark.parametrize(
    "rule, message",
    [
        (shell("a", "", output=["o"]), "unknown key 'stage.a.output'. Did you mean 'outputs'"),
        (shell("a", "", outputs=["o", 3]), r"t\.toml: stage\.a\.outputs must hold only strings, not 3"),
        (shell("a", "", outputs="o"), r"stage\.a\.outputs must be a list of strings"),
        (shell("a", "", outputs=["o"], network="yes"), "network must be true or false, not 'yes'"),
        (shell("a", "", outputs=["../o"]), "must be relative"),
        (shell("a", "", outputs=["o"], scratch="../o"), "a folder inside the working folder"),
        (shell("a", "", outputs=["o"], inputs=["*.c"]), r"No file matches \*\.c"),
        (shell("a", "", outputs=["o"], pool="kernels"), "Did you mean 'kernel'"),
        (shell("a", "", outputs=["o"], run=["no-such-program"]), "neither on PATH"),
        (shell("first", "", outputs=["o"], needs=["frist"]), "Did you mean 'first'"),
        (shell("a", "", outputs=["o"], needs=["b"]) + shell("b", "", needs=["a"]), "a -> b -> a"),
        (shell("a", "", outputs=["o"], targets=["t"]), "t/a -> t/a"),
        (
            shell("a", "echo 1 >o", outputs=["o"]) + shell("b", "echo 2 >o", outputs=["o"]),
            "Two different files",
        ),
        ("[stage.a]\noutputs = ['o']", "needs a command"),
        ("[stage.a", r"t\.toml: .*line 1|t\.toml: .*end of document"),
    ],
)
def test_a_bad_rule_gets_its_cause(folder, rule, message):
    folder.write({"rules/t.toml": rule})
    with pytest.raises(BuildError, match=message):
        folder.build()


def test_a_reflink_is_checked_like_a_copy(folder, monkeypatch):
    """Few file systems have reflinks, so a copy stands in for one."""
    cloned = []

    def reflink(source, file):
        cloned.append(source.name)
        return os.pwrite(file.fileno(), source.read_bytes(), 0)

    monkeypatch.setattr(content, "reflink", reflink)
    data = random.Random(0).randbytes(LARGE + 1)
    (folder.root / "big").write_bytes(data)
    folder.write({"rules/t.toml": shell("s", "cat big >out", inputs=["big"], outputs=["out"])})
    folder.build()
    (blob,) = folder.blobs()
    assert cloned == ["big", blob.name]
    blob.write_bytes(data[::-1])
    (folder.root / "build/t/out").unlink()
    assert folder.build() == {"s"}
    assert (folder.root / "build/t/out").read_bytes() == data


@pytest.mark.parametrize("fails", [False, True])
def test_a_large_output_is_synced_while_its_command_runs(folder, tmp_path, monkeypatch, fails):
    synced, fsync = tmp_path / "synced", os.fsync

    def noting(descriptor):
        if os.fstat(descriptor).st_size > LARGE and not synced.exists():
            synced.touch()
            if fails:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    script = f"head -c {LARGE + 1} /dev/urandom >out; until [ -e {synced} ]; do sleep 0.01; done"
    folder.write({"rules/t.toml": shell("s", script, outputs=["out"], timeout="30 seconds")})
    with pytest.raises(BuildError, match="Cannot write to the store") if fails else nullcontext():
        folder.build()
    assert bool(folder.blobs()) != fails
