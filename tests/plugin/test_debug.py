"""`debug:T stage=S`."""

import os
import pstats
import shlex
import signal
import subprocess
from functools import partial

import pytest
from clusters import read_until
from projects import is_alive, shell

DODO = """
from ipubuild import *
DOIT_CONFIG = doit_config()
names = Stage("names", "work:names")
each = Family("each", names, lambda key, value: Stage(f"each/{key}", "work:invert", {"number": value}))
def task_ipubuild():
    return tasks(Target("py", {"all": each}))
"""
WORK = """
def names():
    breakpoint() if __import__("os").environ.get("STOP") else None
    return {"good": 4, "bad": 0}

def invert(number):
    return 1 / number
"""


def typing(folder, text, *arguments, status=0, **environment):
    run = partial(subprocess.run, input=text, timeout=120)
    done = folder._launch(run, arguments, environment | {"SHELL": "sh"})
    assert done.returncode == status, done.stdout
    return done.stdout


def advice(printed):
    return shlex.split(printed.partition("To look into it: doit ")[2].splitlines()[0])


def test_a_failure_gives_the_command_that_opens_a_shell_in_its_folder(folder):
    rule = '[variables]\nword = "a"\n' + shell("first", "echo '{word}' >made", outputs=["made"])
    rule += shell("s", "touch c/left; false", foreach="*.txt", needs=["first"], outputs=["o"], scratch="c")
    folder.write({"rules/t.toml": rule, "it's.txt": "text\n"})
    words = advice(folder.doit("build:t", "word=b c", status=1))
    assert words == ["debug:t", "stage=s/it's.txt", "word=b c"]
    records = list(folder.store.glob("records/*/*"))
    script = 'cat made "$PWD/it\'s.txt"; ls c; rm c/left; umask; echo "[${PWD%-*} $OTHER]"; : >o'
    for _ in range(2):
        assert "false'\nb c\ntext\nleft\n0022\n[/tmp/ipubuild-stage ]\n" in typing(
            folder, script, *words, OTHER="1"
        )
    assert list(folder.store.glob("records/*/*")) == records


def test_what_was_started_in_the_shell_ends_with_it(folder, tmp_path):
    folder.write({"rules/t.toml": shell("s", "false", pool="verdict")})
    typing(folder, f"setsid sleep 99 >/dev/null 2>&1 & echo $! >{tmp_path}/pid", "debug:t", "stage=s")
    assert not is_alive(int((tmp_path / "pid").read_text()))


def test_a_failed_verdict_gives_it_too(folder):
    folder.write({"rules/t.toml": shell("s", "false", pool="verdict")})
    assert advice(folder.doit("validate:t", status=1)) == ["debug:t", "stage=s"]


@pytest.fixture
def python(folder):
    folder.write({"dodo.py": DODO, "work.py": WORK})
    return folder


def test_an_exception_opens_pdb_and_a_breakpoint_stops(python):
    words = advice(python.doit("build:py", status=1))
    assert words == ["debug:py", "stage=each/bad"]
    assert "(Pdb) 'number is 0'" in typing(python, "p f'number is {number}'\nq\n", *words, status=1)
    assert "(Pdb) 42" in typing(python, "p 6 * 7\nc\n", "debug:py", "stage=names", STOP="1")


def test_ctrl_c_opens_pdb_in_a_stage_that_hangs(python):
    python.write({"work.py": "import time\ndef names():\n    print('hung')\n    time.sleep(99)"})
    reset = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, start_new_session=True, preexec_fn=reset)
    with python._launch(start, ["debug:py", "stage=names"], {}) as debug:
        read_until(debug, "hung")
        os.killpg(debug.pid, signal.SIGINT)
        read_until(debug, "KeyboardInterrupt")
        assert "42\n(Pdb)" in debug.communicate("p 6 * 7\nq\n", timeout=60)[0]
    assert debug.returncode == 1


def test_a_function_is_profiled(python):
    python.doit("debug:py", "stage=each/good", "profile=out.prof")
    assert "invert" in pstats.Stats(str(python.root / "out.prof")).get_stats_profile().func_profiles
    assert "each/good" in python.doit("explain:py")


@pytest.mark.parametrize(
    "words, message",
    [
        (["debug:py"], "Say which stage"),
        (["debug:py", "stage=name"], "Did you mean 'names'?"),
        (["debug:py", "stage=each"], "Name one: each/bad, each/good"),
        (["debug:py", "stage=names", "profile=no/file"], "a folder that exists"),
        (["debug:t", "stage=s", "profile=file"], "for Python stages"),
    ],
)
def test_a_mistake_is_named(python, words, message):
    python.write({"rules/t.toml": shell("s", "true", pool="verdict")})
    assert message in python.doit(*words, status=1)
