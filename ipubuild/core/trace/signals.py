"""Deals with signals, each of which can make a stopped call fail with EINTR if its handler lacks SA_RESTART.

Programs do not expect that of a call on a file: dash would take an existing one for absent.
"""

import os
import signal
import struct

from ipubuild.core.trace.seccomp import Arguments, Memory

_RESTARTING = (signal.SIGCHLD, signal.SIGPROF, signal.SIGVTALRM)  # Their handlers are given the flag.
_SENT_BY_HAND = (signal.SIGUSR1, signal.SIGUSR2)
WATCHED = (*_RESTARTING, *_SENT_BY_HAND, signal.SIGALRM)  # The others are there to end a wait, so they must.
_DEFERRING = ("perl", "python", "ruby")  # These run a handler only once the call that it came in has ended.
_SA_RESTART, _SIG_IGN = 0x10000000, 1


class Signals:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._handled: set[int] = set()  # Without the flag.
        self._arriving: set[int] = {signal.SIGCHLD, signal.SIGALRM}

    def handle(self, thread: int, given: Arguments) -> None:
        number = given[0] & 0xFF
        handler, flags = self._memory.words(thread, given[1], 2) if given[1] else (0, 0)
        if handler <= _SIG_IGN or flags & _SA_RESTART:
            return
        program = os.readlink(f"/proc/{thread}/exe").rpartition("/")[2]  # noqa: PTH115
        if number not in _RESTARTING or (number == signal.SIGCHLD and program.startswith(_DEFERRING)):
            self._handled.add(number)
        else:
            self._memory.write(thread, given[1] + 8, struct.pack("=Q", flags | _SA_RESTART))

    def send(self, position: int, _: int, given: Arguments) -> None:
        self._arriving.add(given[position] & 0xFF)

    def interrupting(self) -> str:
        """Names a signal that may have made a call fail, if there is one."""
        return min((signal.Signals(number).name for number in self._handled & self._arriving), default="")
