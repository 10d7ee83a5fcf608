"""Ctrl-C ends doit while tasks' threads are still at work."""

import signal

import pytest
from clusters import read_until
from projects import DODO

pytestmark = pytest.mark.new_processes

TASK = """
def task_work():
    return {"actions": [work]}
"""
INTERRUPT = """
import signal, threading, time
def work():
    time.sleep(1)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    time.sleep(99)
"""
NATIVE = """
import sys, time, {library}

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

def work():
    sys.slow_exit = SlowExit()
    print("Working", file=sys.__stdout__, flush=True)
    while True:
        {call}
"""
CALLS = {
    "blake3": "blake3.blake3(bytes(1 << 26))",
    "obstore": "obstore.store.MemoryStore().put('name', bytes(1 << 20))",
    "watchfiles": "next(watchfiles.watch('dodo.py'))",
}


def start(folder, work):
    folder.write({"dodo.py": DODO + TASK + work})
    return folder.start("-n", "2", "work")


def assert_ends_as_interrupted(build):
    try:
        output = build.communicate(timeout=20)[0]
    finally:
        build.kill()
    assert build.returncode == 130, output


def test_ctrl_c_ends_a_build_whichever_thread_the_signal_reaches(folder):
    with start(folder, INTERRUPT) as build:
        assert_ends_as_interrupted(build)


@pytest.mark.parametrize("library", CALLS)
def test_ctrl_c_is_no_crash_while_a_thread_is_in_native_code(folder, library):
    """Python's exit aborts if a thread is in a library built with an old PyO3.

    So ci/floors.py runs this on the lowest versions that pyproject.toml allows.
    """
    with start(folder, NATIVE.format(library=library, call=CALLS[library])) as build:
        read_until(build, "Working")
        build.send_signal(signal.SIGINT)
        assert_ends_as_interrupted(build)
