"""No process outlives its stage or its build, and no wait for a lock is silent or holds up other work."""

import fcntl
import os
import signal
import sys
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
from projects import is_alive, shell, wait_until

from ipubuild import BuildError, Stage, Target
from ipubuild.core.processes import mounts
from ipubuild.core.processes.programs import Programs
from ipubuild.core.processes.supervisor import Setup, _hung_up
from ipubuild.core.run.runner import _resource
from ipubuild.core.store import lease

pytestmark = pytest.mark.new_processes

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
DODO = """
from ipubuild import *
DOIT_CONFIG = doit_config()
def task_ipubuild():
    return tasks(Target("t", {"o": Stage("t/s", "work:run")}))
"""


def pid_in(path):
    wait_until(lambda: path.exists() and path.read_text())
    return int(path.read_text())


@pytest.fixture
def card(tmp_path):
    """The name of a resource that no other test uses, and its open lock file."""
    descriptor = _resource(name := str(tmp_path))
    yield name, descriptor
    os.unlink(os.path.realpath(f"/proc/self/fd/{descriptor}"))  # noqa: PTH108
    os.close(descriptor)


def test_a_daemon_ends_with_its_command(folder, tmp_path):
    script = f"(setsid sleep 99 & echo $! >{tmp_path}/pid); touch o"
    folder.write({"rules/t.toml": shell("s", script, outputs=["o"])})
    with folder.open() as context:
        context.engine.settle(context.project.outputs("t"))
        assert not is_alive(pid_in(tmp_path / "pid"))


def test_a_daemon_ends_with_its_function(folder):
    daemon = "subprocess.Popen(['sleep', '99'], start_new_session=True)"
    folder.write({"work.py": f"import subprocess\ndef run() -> int: return {daemon}.pid"})
    with folder.open() as context:
        assert not is_alive(context.engine.load(Stage("s", "work:run"), int))


@pytest.mark.parametrize("number", SIGNALS)
def test_a_command_may_clean_up_and_gives_no_verdict(folder, tmp_path, number):
    script = f"trap 'sleep .2; touch {tmp_path}/tidy; exit 0' TERM; sleep 99 & echo $! >{tmp_path}/pid; wait"
    folder.write({"rules/t.toml": shell("s", script, pool="verdict")})
    (work := tmp_path / "work").mkdir()
    build = folder.start("build:t", TMPDIR=str(work))
    pid = pid_in(tmp_path / "pid")
    build.send_signal(number)
    assert "Traceback" not in build.communicate(timeout=60)[0]
    assert build.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert (tmp_path / "tidy").exists() and not is_alive(pid)
    assert not list(folder.store.glob("records/*/*"))
    assert bool(list(work.iterdir())) == (number == signal.SIGKILL)
    folder.doit("cache:stats")
    assert not list(work.iterdir())


@pytest.mark.parametrize("number", SIGNALS)
def test_a_function_may_clean_up_and_gives_no_result(folder, tmp_path, number):
    work = f"""
        import os, pathlib, time
        def run() -> int:
            try:
                pathlib.Path("{tmp_path}/pid").write_text(str(os.getpid()))
                time.sleep(99)
            finally:
                time.sleep(0.2)
                pathlib.Path("{tmp_path}/tidy").touch()
                return 1
    """
    folder.write({"dodo.py": DODO, "work.py": work})
    build = folder.start("-n", "0", "build:t")
    pid = pid_in(tmp_path / "pid")
    build.send_signal(number)
    build.communicate(timeout=60)
    assert (tmp_path / "tidy").exists() and not is_alive(pid)
    assert not list(folder.store.glob("records/*/*"))


def test_a_resource_is_held_until_a_stubborn_daemon_is_killed(folder, tmp_path, card):
    daemon = f"trap '' TERM; exec 3>&- 4>&- 5>&- 6>&-; setsid sleep 99 & echo $! >{tmp_path}/pid; wait"
    folder.write({"rules/t.toml": shell("s", daemon, pool="verdict", exclusive=card[0])})
    build = folder.start("build:t")
    pid = pid_in(tmp_path / "pid")
    build.kill()
    fcntl.flock(card[1], fcntl.LOCK_EX)
    assert not is_alive(pid)
    build.communicate(timeout=60)


def test_an_import_that_never_ends_goes_with_the_build(folder, tmp_path):
    work = (
        f"import os, time\nprint(os.getpid(), file=open('{tmp_path}/pid', 'w'), flush=True)\ntime.sleep(99)"
    )
    folder.write({"dodo.py": DODO, "work.py": work})
    build = folder.start("build:t")
    pid = pid_in(tmp_path / "pid")
    build.kill()
    build.communicate(timeout=60)
    assert not is_alive(pid)


def test_a_second_build_ends_with_the_first(folder, tmp_path):
    script = f"mkdir {tmp_path}/once || {{ sleep 99 & echo $! >{tmp_path}/pid; wait; }}; touch o"
    folder.write({"rules/t.toml": shell("s", script, outputs=["o"])})
    build = folder.start("repro:t")
    pid = pid_in(tmp_path / "pid")
    build.kill()
    build.communicate(timeout=60)
    assert not is_alive(pid)


@pytest.mark.parametrize("pool", ["concurrent.futures.ThreadPoolExecutor", "multiprocessing.Pool"])
def test_a_pool_that_is_started_on_import_works(folder, pool):
    work = f"""
        import concurrent.futures, multiprocessing
        POOL = {pool}(1)
        list(POOL.map(abs, [-1]))
        def run() -> int: return sum(POOL.map(abs, [-1, -2]))
    """
    folder.write({"dodo.py": DODO, "work.py": work})
    folder.doit("build:t")
    assert folder.read("build/t/o") == "3"


def test_other_modules_are_imported_once_for_all_their_stages_but_the_first(folder):
    folder.write({"work.py": "import os\nPID = os.getpid()\ndef run(n: int) -> int: return PID"})
    folder.build(Target("t", {name: Stage(name, "work:run", {"n": ord(name)}) for name in "abcd"}), jobs=1)
    assert len({folder.read(f"build/t/{name}") for name in "abcd"}) == 2


@pytest.mark.parametrize("task", ["build:t", "lock:t"])
def test_a_wait_is_announced_holds_no_job_slot_and_can_be_interrupted(folder, tmp_path, card, task):
    rule = "".join(shell(name, f"touch {name}", outputs=[name], exclusive=card[0]) for name in "ab")
    folder.write({"rules/t.toml": rule + shell("free", f"touch free {tmp_path}/ran", outputs=["free"])})
    fcntl.flock(card[1], fcntl.LOCK_EX)
    build = folder.start("-n", "1", task)
    try:
        wait_until((tmp_path / "ran").exists)
        assert any(f"wait  t/b: for the resource {card[0]}" in line for line in build.stdout)
    finally:
        build.send_signal(signal.SIGINT)
        build.communicate(timeout=60)
    assert build.returncode == 130


def test_stages_that_waited_still_keep_to_the_job_limit(folder, tmp_path, card):
    script = f"mkdir {tmp_path}/slot && sleep .1 && rmdir {tmp_path}/slot && touch $0"
    rule = "".join(
        shell(name, "", run=["sh", "-c", script, name], outputs=[name], exclusive=card[0]) for name in "ab"
    )
    rule += "".join(shell(name, "", run=["sh", "-c", script, name], outputs=[name]) for name in "cde")
    folder.write({"rules/t.toml": rule})
    fcntl.flock(card[1], fcntl.LOCK_EX)
    build = folder.start("-n", "1", "build:t")
    assert any(line.startswith("run   t/c") for line in build.stdout)
    fcntl.flock(card[1], fcntl.LOCK_UN)
    said = build.communicate(timeout=60)[0]
    assert build.returncode == 0, said


def test_a_wait_for_the_store_is_announced(chain):
    chain.build()
    with chain.open() as context, lease.gate(disk := context.cache.store.disk):
        build = chain.start("build:t")
        assert build.stdout.readline().startswith(f"wait  for {disk.gate}")
    said = build.communicate(timeout=60)[0]
    assert build.returncode == 0, said


def test_a_channel_may_close_before_its_supervisor_watches_it():
    """As it can after a very short run on a busy machine."""
    os.close(channel := os.open(os.devnull, os.O_RDONLY))
    assert _hung_up(channel) is None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("handler", ["", "signal.signal(N, lambda *_: None)"])
def test_a_function_that_swallows_its_interrupt_gives_no_result(folder, number, handler):
    work = f"""
        import contextlib, os, signal, time
        def run(N: int) -> str:
            {handler}
            with contextlib.suppress(KeyboardInterrupt):
                os.kill(os.getpid(), N)
                time.sleep(0.1)
            return "half"
    """
    folder.write({"work.py": work})
    with pytest.raises(BuildError, match=f"killed by signal {int(number)}"):
        folder.build(Target("t", {"o": Stage("t/s", "work:run", {"N": int(number)})}))
    assert not list(folder.store.glob("records/*/*"))


@pytest.mark.parametrize(
    "script",
    [
        "(exec >>o; sleep 0.5; echo rest) &",
        "(sleep 0.5; echo rest >>o) &",
        "(sleep 0.5; echo rest) | cat >>o &",
    ],
)
def test_what_is_left_writing_may_finish(folder, script):
    folder.write({"rules/t.toml": shell("s", f"echo first >o; {script}", outputs=["o"])})
    folder.build()
    assert folder.read("build/t/o") == "first\nrest\n"


@pytest.mark.parametrize("trace", [True, False])
def test_an_output_that_is_still_open_fails_the_command(folder, trace):
    folder.write({"rules/t.toml": shell("s", "mkdir o; sleep 99 >o/log &", outputs=["o"], trace=trace)})
    with pytest.raises(BuildError, match="sleep still had log open"):
        folder.build()
    assert not list(folder.store.glob("records/*/*"))


@pytest.mark.parametrize(
    "writer",
    ["subprocess.Popen(['sleep', '99'], stdout=file)", "threading.Timer(99, print, [file]).start()"],
)
def test_an_output_that_is_still_open_fails_the_function(folder, writer):
    work = f"""
        import pathlib, subprocess, threading
        def run() -> pathlib.Path:
            file = open("o", "w")
            {writer}
            return pathlib.Path("o")
    """
    folder.write({"work.py": work})
    with pytest.raises(BuildError, match="had o open for writing"):
        folder.build(Target("t", {"o": Stage("t/s", "work:run")}))


def test_a_command_whose_work_had_to_be_stopped_fails(folder):
    folder.write({"rules/t.toml": shell("s", "echo >o; (sleep 99; echo >>o) &", outputs=["o"])})
    with pytest.raises(BuildError, match="exited while sh was still running"):
        folder.build()
    server = f"{sys.executable} -c 'import socket; socket.create_server((\"127.0.0.1\", 0)).accept()'"
    folder.write({"rules/t.toml": shell("s", f"echo >o; sleep 99 & {server} &", outputs=["o"])})
    assert [folder.build(), folder.build()] == [{"s"}, set()]


@pytest.mark.parametrize(
    "start, fails",
    [
        ("subprocess.Popen('sleep 1; echo >>o', shell=True)", True),
        ("os.system('(sleep 1; echo >>o) &')", True),
        ("KEPT.append(multiprocessing.get_context('spawn').Pool(1)); KEPT[0].map(abs, [1])", False),
    ],
)
def test_a_function_whose_work_had_to_be_stopped_fails(folder, start, fails):
    work = f"""
        import multiprocessing, os, pathlib, subprocess
        KEPT = []
        def run() -> pathlib.Path:
            open("o", "w").close()
            {start}
            return pathlib.Path("o")
    """
    folder.write({"work.py": work})
    with pytest.raises(BuildError, match="sh was still running") if fails else nullcontext():
        folder.build(Target("t", {"o": Stage("t/s", "work:run")}))


@pytest.mark.parametrize(
    "on_import, expression",
    [
        ("random.seed(0)", "random.random()"),
        ("FILE = open(os.__file__)", "len(FILE.read())"),
        ("HERE = pathlib.Path.cwd()", "HERE == pathlib.Path.cwd()"),
        ("HERE = os.environ['TMPDIR']", "HERE == os.environ['TMPDIR']"),
        ("HERE = tempfile.mkdtemp()", "(os.listdir(HERE), open(f'{HERE}/x', 'w').close())"),
        ("os.mkdir('made')", "os.listdir()"),
        ("os.chdir('/usr')", "os.getcwd()"),
        ("os.umask(0o077)", "os.umask(0)"),
    ],
)
def test_every_stage_finds_what_a_fresh_import_leaves(folder, on_import, expression):
    work = (
        f"import os, pathlib, random, tempfile\n{on_import}\ndef run(n: int) -> str: return str({expression})"
    )
    folder.write({"work.py": work})
    folder.build(Target("t", {name: Stage(name, "work:run", {"n": ord(name)}) for name in "abc"}), jobs=1)
    assert len({folder.read(f"build/t/{name}") for name in "abc"}) == 1


def test_a_supervisor_that_stays_counts_each_run_alone_and_may_be_killed(tmp_path):
    def run(code, **settings):
        words = [sys.executable, "-S", "-c", f"import os; print(os.getppid(), os.listdir('/dev/fd')); {code}"]
        ending = programs.run(words, tmp_path, {}, tmp_path / "log", setup=Setup(is_traced=True, **settings))
        return ending, (tmp_path / "log").read_text().splitlines()[-1]

    with closing(Programs()) as programs:
        (large, first), (small, second) = run("sum(b'1' * 200_000_000)"), run("")
        assert first == second
        assert small.peak_rss < 200e6 < large.peak_rss and small.cpu_seconds < large.cpu_seconds
        if mounts.are_allowed(tmp_path):  # A process with threads cannot enter a user namespace.
            assert run("", mounts=[mounts.Mount(tmp_path, tmp_path)])[1].split()[0] != first.split()[0]
        os.kill(supervisor := int(first.split()[0]), signal.SIGKILL)
        wait_until(lambda: not Path(f"/proc/{supervisor}").exists())
        ending, third = run("")
        assert ending.code == 0 and third != first
    assert not is_alive(int(third.split()[0]))
