"""After Ctrl-C, Python exits while tasks' threads are still at work.

Before 3.14 it ends such a thread in a way that aborts the process if the thread is in a library built with an
old PyO3. So the lowest versions in pyproject.toml must pass this test, and ci/floors.py runs it on them.
"""

import signal

import pytest
from clusters import read_until

DODO = """
import sys, time, {library}
from ipubuild import doit_config, tasks
DOIT_CONFIG = doit_config()

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

def work():
    sys.slow_exit = SlowExit()
    print("Working", file=sys.__stdout__, flush=True)
    while True:
        {call}

def task_work():
    return {{"actions": [work]}}

def task_ipubuild():
    return tasks()
"""
CALLS = {
    "blake3": "blake3.blake3(bytes(1 << 26))",
    "obstore": "obstore.store.MemoryStore().put('name', bytes(1 << 20))",
    "watchfiles": "next(watchfiles.watch('dodo.py'))",
}


@pytest.mark.parametrize("library", CALLS)
def test_ctrl_c_is_no_crash_while_a_thread_is_in_native_code(folder, library):
    folder.write({"dodo.py": DODO.format(library=library, call=CALLS[library])})
    with folder.start("-n", "2", "work") as build:
        read_until(build, "Working")
        build.send_signal(signal.SIGINT)
        output = build.communicate(timeout=60)[0]
    assert build.returncode == 130, output
