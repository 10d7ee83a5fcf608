"""Threads that are used again, and can be left hanging. Python waits at exit for those of an executor.

Landlock confines a thread for good, so a user's task must never run on one of these.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

Inbox = SimpleQueue[Callable[[], None]]
_idle: list[Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def start(work: Callable[[], None]) -> None:
    """Runs `work` at once, however many others have not ended."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
    inbox.put(work)


def _serve(inbox: Inbox) -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)
