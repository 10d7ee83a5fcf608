import threading
from queue import SimpleQueue

from ipubuild.core import threads


def test_work_that_hangs_holds_up_neither_other_work_nor_exit():
    release, started = threading.Event(), SimpleQueue()

    def hang():
        started.put(threading.current_thread())
        release.wait()

    try:
        for _ in range(100):
            threads.start(hang)
        hanging = {started.get(timeout=60) for _ in range(100)}
    finally:
        release.set()
    assert len(hanging) == 100
    assert all(thread.daemon for thread in hanging)


def test_threads_are_used_again():
    ran, seen = SimpleQueue(), set()
    for _ in range(200):
        threads.start(lambda: ran.put(threading.current_thread()))
        seen.add(ran.get(timeout=60))
    assert len(seen) < 200
