"""The real doit, as people run it."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from projects import DODO, Folder, chain_output, shell

from ipubuild.core.store.records import Records

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_explain_and_info_say_why_and_run_nothing(chain):
    assert "would run    t/upper: not built here before" in chain.doit("explain:t")
    assert not list(chain.store.glob("records/*/*"))
    chain.doit("build:t")
    assert "nothing would run" in chain.doit("explain:t")
    assert "up-to-date" in chain.doit("info", "build:t")
    chain.write({"in.txt": "b"})
    said = chain.doit("explain:t")
    assert "would run    t/upper: file changed: in.txt" in said and "may run      t/twice" in said
    assert "file changed: in.txt" in chain.doit("info", "t/upper", status=1)
    assert "R t/twice" in chain.doit("list", "--all", "--status")
    assert len(list(chain.store.glob("records/*/*"))) == 4  # Two results and their leads.


def test_clean_forget_and_always(chain):
    chain.doit()
    chain.doit("clean", "--dry-run")
    assert (chain.root / "build/t/out").exists()
    chain.doit("clean", "build:t")
    assert not (chain.root / "build/t").exists()
    for command, expected in [
        ((), set()),
        (("forget", "build:t"), {"upper", "twice"}),
        (("forget", "t/twice"), {"twice"}),
        (("forget", "--all"), {"upper", "twice"}),
        ((), set()),
    ]:
        if command:
            chain.doit(*command)
        chain.doit("build:t")
        assert chain.ran() == expected
    chain.doit("-a", "-n", "2", "-P", "process", "build:t")
    assert chain.ran() == {"upper", "twice"}
    assert chain.read("build/t/out") == chain_output("a")


def test_the_json_reporter_gets_nothing_but_json(chain):
    chain.doit("build:t")
    chain.write({"in.txt": "A"})
    results = {
        task["name"]: task["result"] for task in json.loads(chain.doit("-r", "json", "build:t"))["tasks"]
    }
    assert results == {"t/upper": "success", "t/twice": "up-to-date", "build:t": "up-to-date"}
    (alone,) = json.loads(chain.doit("-r", "json", "-s", "t/twice"))["tasks"]
    assert alone["result"] == "up-to-date"


def test_continue_goes_on_past_a_failed_stage_and_a_broken_rule(chain):
    chain.write({"rules/a.toml": shell("s", "echo why; false", outputs=["o"]), "rules/broken.toml": "["})
    assert "\nwhy" in chain.doit("-n", "1", "build:a", "build:t", status=1)
    assert not (chain.root / "build/t").exists()
    assert "broken.toml" in chain.doit("-c", "build", status=2)
    assert chain.ran() == {"upper", "twice"} and chain.rows["s"]["outcome"] == "failed"


def test_independent_stages_run_side_by_side(folder, tmp_path):
    meet = (
        f"touch $0; cd {tmp_path}; touch $0; for i in `seq 99`; do [ -e $1 ] && exit; sleep .1; done; false"
    )
    tables = [shell(me, "", run=["sh", "-c", meet, me, you], outputs=[me]) for me, you in ("ab", "ba")]
    folder.write({"rules/t.toml": "".join(tables)})
    folder.doit(*([] if os.cpu_count() > 1 else ["-n", "2"]), "build:t")


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["build:tt"], "no target 'tt'. Did you mean 't'?"),
        (["biuld:t"], "Did you mean 'build:t'?"),
        (["info", "t/uper"], "Did you mean 't/upper'?"),
        (["cache:evict", "entri=x"], "no variable 'entri'. Did you mean 'entry'?"),
        (["build:x*"], "There is no target"),
        (["build:t", "-a"], "Put doit's options first"),
    ],
)
def test_a_slip_is_refused_before_anything_runs(chain, arguments, message):
    assert message in chain.doit(*arguments, status=3)
    assert not (chain.root / "build").exists()


@pytest.mark.new_processes
def test_an_unknown_doit_is_refused(chain):
    chain.write({"dodo.py": f"import doit\ndoit.__version__ = (0, 38, 0)\ndel doit.task\n{DODO}"})
    said = chain.doit("build:t", status=3)
    assert "ipubuild needs doit 0.37, not 0.38" in said and "Traceback" not in said


def test_no_task_is_skipped_quietly(chain):
    chain.write({"rules/u.toml": shell("s", "touch o", outputs=["o"])})
    chain.doit("build:t", "build:t", "build:u")
    assert chain.ran() == {"upper", "twice", "s"}
    chain.doit("ignore", "t/upper")
    assert "build:t did not run" in chain.doit("build", status=1)


def test_cache_tasks_take_their_turn(chain):
    chain.doit("build:t")
    chain.doit("cache:evict", "entry=t/upper", "build:t")
    assert chain.ran() == {"upper"}
    chain.blobs()[0].write_bytes(b"damage")
    said = chain.doit("cache:verify", "cache:gc", "cache:stats")
    assert "Damaged: 1." in said and "Entries removed: 0." in said
    program = next(line.split() for line in said.splitlines() if line.startswith("program"))
    assert (program[1], *program[-4:-2]) == ("4", "1", "3")  # Entries with their leads, hits and runs.
    assert "Did you mean 't/upper'" in chain.doit("cache:evict", "entry=t/uper", status=1)


def test_ordinary_tasks_come_before_and_after_stages(folder):
    ordinary = """
def task_make():
    return {"actions": ["cp seed in.txt"], "file_dep": ["seed"], "targets": ["in.txt"]}

def task_ship():
    return {"actions": ["cp build/t/out shipped"], "file_dep": ["build/t/out"]}
"""
    rule = shell("s", "cp in.txt out", inputs=["in.txt"], outputs=["out"], after=["make"])
    folder.write({"dodo.py": DODO + ordinary, "rules/t.toml": rule})
    for text in "a", "bb", "a":
        folder.write({"seed": text})
        folder.doit("ship")
        assert folder.read("shipped") == text
    assert "-- ship" in folder.doit()
    folder.write({".doit.db.json": "{damage"})
    assert ".  ship" in folder.doit()


@pytest.mark.new_processes
def test_a_no_op_imports_nothing_heavy(tmp_path):
    folder = Folder(shutil.copytree(EXAMPLES / "words", tmp_path / "words"))
    folder.doit("build:words")
    assert json.loads(folder.read("build/words/top.json"))[0] == ["the", 5]
    lines = folder.doit("build:words", PYTHONPROFILEIMPORTTIME="1").splitlines()
    assert folder.ran() == set() and len(folder.rows) == 4
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "ipubuild" in imported
    assert not imported & {
        "attrs",
        "cattrs",
        "filelock",
        "http",
        "numpy",
        "rich",
        "ssl",
        "wasmtime",
        "zstandard",
    }
    folder.doit("forget", "build:words")
    folder.doit("build:words")
    assert len(folder.ran()) == 4


def test_a_terminal_shows_bars_and_ctrl_c_leaves_nothing(folder):
    folder.write({"rules/t.toml": shell("slow", "exec sleep 60", outputs=["o"])})
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "doit", "build:t"]
    with subprocess.Popen(
        command,
        cwd=folder.root,
        stdout=theirs,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    ) as build:
        os.close(theirs)
        shown = b""
        while b"0:00:01" not in shown:
            shown += os.read(ours, 4096)
        build.send_signal(signal.SIGINT)
        assert build.wait(30) == 130
    os.close(ours)
    assert not list(folder.store.glob("sessions/*")) and not list(folder.store.glob("records/*/*"))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_cc_example(tmp_path):
    folder = Folder(shutil.copytree(EXAMPLES / "cc", tmp_path / "cc"))
    assert "device/test: passed\nHello" in folder.doit("build:hello", "build:device")
    assert subprocess.check_output(folder.root / "build/hello/hello") == b"Hello\n"
    folder.write({"src/main.c": folder.read("src/main.c") + "// A comment.\n"})
    assert "stands" in folder.doit("build:device")
    assert folder.ran() == {"main"}


def waiting_for_each_other(name, *others, **settings):
    """It ends only once the others have started, so that nothing else can start before they have."""
    waits = "".join(f"until [ -e $MARKS/{other} ]; do sleep 0.01; done; " for other in others)
    script = f"touch $MARKS/{name} {name}; {waits}"
    return shell(name, script, outputs=[name], env=["MARKS"], timeout="30 seconds", **settings)


def started(said):
    return [line.split()[1].strip(":").removeprefix("t/") for line in said.splitlines() if line[:4] == "run "]


@pytest.mark.parametrize("task", ["build:t", "lock:t", "gate:t", "report:t"])
def test_the_longest_chain_starts_first(folder, tmp_path, task):
    short = [shell(name, f"touch {name}", outputs=[name]) for name in "abc"]
    heads = [waiting_for_each_other("x", "y"), waiting_for_each_other("y", "x")]
    folder.write(
        {"rules/t.toml": "".join([*short, *heads, shell("z", "touch z", needs=["x", "y"], outputs=["z"])])}
    )
    folder.write({"rules/t.toml": folder.read("rules/t.toml") + "[gate]\ncheck = false\nrepro = false\n"})
    said = folder.doit("-n", "2", task, MARKS=str(tmp_path), status=int(task == "gate:t"))
    assert set(started(said)[:2]) == {"x", "y"}


@pytest.mark.parametrize("task", ["build:t", "lock:t"])
def test_a_chain_that_has_begun_goes_on_before_stages_that_are_as_far_from_the_end(folder, tmp_path, task):
    rest = [waiting_for_each_other(name, "y") for name in "abc"]
    chain = [shell("x", "touch x", outputs=["x"]), waiting_for_each_other("y", needs=["x"])]
    folder.write({"rules/t.toml": "".join([*rest, *chain])})
    assert started(folder.doit("-n", "2", task, MARKS=str(tmp_path))).index("y") == 2


def test_the_stages_that_took_longest_start_first(folder, tmp_path):
    short = [shell(name, f"touch {name}", outputs=[name]) for name in "abc"]
    slow = [waiting_for_each_other("x", "y"), waiting_for_each_other("y", "x")]
    folder.write({"rules/t.toml": "".join([*short, *slow])})
    folder.doit("-n", "2", "build:t", MARKS=str(tmp_path))
    for path in folder.store.glob("records/*/*"):
        record = Records.read(path)
        path.write_bytes(replace(record, seconds=60 if record.name in ("t/x", "t/y") else 1).encode())
    (tmp_path / "again").mkdir()
    assert set(started(folder.doit("-a", "-n", "2", "build:t", MARKS=str(tmp_path / "again")))[:2]) == {
        "x",
        "y",
    }


def test_with_one_job_a_task_is_looked_at_only_after_those_named_before_it(chain):
    look = "def task_look():\n    return {'actions': ['echo stale'], 'uptodate': ['test -e build/t/out']}\n"
    chain.write({"dodo.py": DODO + look})
    assert "-- look" in chain.doit("-n", "1", "build:t", "look")


UNTIDY = """
import weakref
log = open("log", "w")
class Cycle(list): ...
def note():
    first = Cycle()
    first.append(first)
    first = weakref.ref(first)
    more = [[] for _ in range(50_000)]
    log.write("kept" if first() else "collected")
    return True
def task_act():
    return {"actions": [note], "clean": [note]}
def task_ask():
    return {"actions": ["false"], "uptodate": [note]}
"""


@pytest.mark.parametrize("words", ["act", "clean act", "ask"])
@pytest.mark.new_processes
def test_ordinary_tasks_have_their_garbage_collected_and_their_files_flushed(folder, words):
    folder.write({"dodo.py": UNTIDY + DODO})
    folder.doit(*words.split())
    assert folder.read("log") == "collected"
