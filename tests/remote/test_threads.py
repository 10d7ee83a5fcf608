import os
import threading
import time
from queue import SimpleQueue

import pytest

from ipubuild.core import threads
from ipubuild.core.store.remote.backend import Fault
from ipubuild.core.store.remote.link import Link
from ipubuild.core.store.remote.settings import Settings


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


def test_many_requests_keep_their_order_and_stop_at_an_error_or_a_silence(tmp_path):
    link = Link(Settings(str(tmp_path), True, frozenset(), (), 0.2, {}, None, False), print)
    assert link.map(lambda number: time.sleep(0.01) or number, range(50)) == list(range(50))
    asked = []
    with pytest.raises(ZeroDivisionError):
        link.map(lambda number: asked.append(number) or 1 / number, range(1000))
    assert asked == [0]
    assert link.map(time.sleep, [0.4]) == [None]  # A pause between requests is no silence of the remote's.
    (tmp_path / "v1").mkdir()
    os.mkfifo(tmp_path / "v1/hangs")
    with pytest.raises(Fault, match="silent"):
        link.map(lambda name: link.get(name, 1), ["hangs"])
