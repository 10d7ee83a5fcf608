import tomllib

import pytest
from blake3 import blake3
from projects import CHAIN, chain_output, shell


def test_only_the_delivered_bytes_decide(folder):
    rule = shell("copy", "cp in.txt copy", inputs=["in.txt"], outputs=["copy"])
    rule += shell("upper", "tr a-z A-Z <copy >'é \"1\"'", needs=["copy"], outputs=['é "1"'])
    folder.write({"rules/t.toml": rule, "in.txt": "a"})
    assert "run `doit lock:t`" in folder.doit("check:t", status=1)
    folder.doit("lock:t", "check:t")
    lock = tomllib.loads(folder.read("rules/t.lock"))
    assert lock["files"] == {'é "1"': blake3(b"A").hexdigest()}
    assert list(lock["stages"]) == ["copy", "upper"]

    folder.write({"in.txt": "A"})
    assert "same bytes: copy." in folder.doit("check:t")
    folder.write({"in.txt": "b"})
    assert "the first changed stage is t/copy" in folder.doit("check:t", status=1)


def test_a_lock_saved_on_windows_and_an_edited_delivery_change_nothing(chain):
    chain.doit("build:t", "lock:t")
    lock = chain.root / "rules/t.lock"
    assert blake3(chain_output("a").encode()).hexdigest() in lock.read_text()
    lock.write_bytes(b"\xef\xbb\xbf" + lock.read_bytes().replace(b"\n", b"\r\n"))
    chain.write({"build/t/out": "edited"})
    chain.doit("check:t")


@pytest.mark.parametrize("text", ["", "<<<<<<< HEAD", "version = 2", "version = 1\n[files]"])
def test_a_lock_that_says_nothing_fails_and_can_be_written_again(chain, text):
    chain.write({"rules/t.lock": text})
    assert "`doit lock:t`" in chain.doit("check:t", status=1)
    chain.doit("lock:t", "check:t")


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("", "files is missing"),
        ("file = {}", "Did you mean 'files'"),
        ("files.a = 1", "files.a must be a string, not 1"),
        ("files = {}\nfigures.a.cycles = true", "figures.a.cycles must be a number"),
    ],
)
def test_a_damaged_lock_names_the_key(chain, text, complaint):
    chain.write({"rules/t.lock": f"version = 1\n{text}"})
    assert complaint in chain.doit("check:t", status=1)


CONFLICT = '<<<<<<< HEAD\nout = "1"\n=======\nout = "2"\n>>>>>>> topic\n'
DIFF3 = CONFLICT.replace("=======", '||||||| base\nout = "0"\n=======')


@pytest.mark.parametrize(
    "text, line", [(f"version = 1\n[files]\n{CONFLICT}", 3), ("\ufeff" + DIFF3.replace("\n", "\r\n"), 1)]
)
def test_a_conflicted_lock_says_so_wherever_it_is_read(chain, text, line):
    chain.write({"rules/t.toml": f"{CHAIN}[variables]\nlevel = 1\n[gate]\nrepro = false"})
    (chain.root / "rules/t@level=0.lock").write_bytes(text.encode())
    said = [chain.doit(task, "level=0", status=1) for task in ("check:t", "gate")]
    chain.doit("report:t", "level=0")
    for each in *said, chain.read("build/gate.md"), chain.read("build/t@level=0.report.html"):
        assert f"t@level=0.lock has a merge conflict marker on line {line}." in each
        assert "run `doit lock:t level=0`" in each
    chain.doit("lock:t", "check:t", "level=0")


@pytest.mark.parametrize("file, status", [("rules/t.toml", 3), ("cache/policy.toml", 1)])
def test_other_conflicted_files_say_so_too(chain, file, status):
    chain.write({file: CONFLICT})
    assert f"{file} has a merge conflict marker on line 1." in chain.doit("build:t", status=status)


def test_a_string_may_hold_conflict_markers(chain):
    chain.write({"rules/t.toml": f"{CHAIN}[variables]\nsample = '''\n{CONFLICT}'''"})
    chain.doit("build:t")
