"""Linux's seccomp user notification: a filter stops chosen system calls, and a listener lets them go on.

libseccomp wraps this too, but no wheel contains it. `seccomp_unotify(2)` has the structures.
"""

import ctypes
import errno
import fcntl
import os
import re
import select
import signal
import struct
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from system_calls import syscalls

# By `uname -m`: the name of the table of calls, and the kernel's code for the architecture.
ARCHITECTURES = {"x86_64": ("x86_64", 0xC000003E), "aarch64": ("arm64", 0xC00000B7)}
NEWEST_CALL = "rseq_slice_yield"  # Nobody has checked whether a call with a higher number reads a file.
OLDEST_KERNEL = (5, 5)
# A flag that means nothing to `sendmsg`. The call that hands the listener over has it, and is not stopped.
HANDOVER = 0x40000000
SENDING = {"kill": 1, "pidfd_send_signal": 1, "tgkill": 2, "tkill": 1}  # Where each has its signal.
PATH_MAX = _PAGE = 4096
_USUAL_LENGTH = 256

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # Offsets in `struct seccomp_data`.
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 38, 1, 8, 32
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_NOTIFICATION, _RESPONSE = struct.Struct("=QI4xiI8x6Q"), struct.Struct("=QqiI")
_LIBC = ctypes.CDLL(None, use_errno=True)

Instruction = tuple[int, int, int, int]  # An operation, how far to jump if true and if false, and a constant.
Arguments = list[int]


def unsupported() -> str:
    """Says why this system can have no tracer, if that shows without trying."""
    system = os.uname()
    if sys.platform != "linux":
        return "it needs Linux"
    if system.machine not in ARCHITECTURES or sys.maxsize < 2**32:
        return "it needs a 64-bit x86 or Arm processor"
    if tuple(map(int, re.findall(r"\d+", system.release)[:2])) < OLDEST_KERNEL:
        return "it needs Linux 5.5 or later"
    return ""


def numbers(machine: str) -> dict[str, int]:
    """Returns the calls that are known, by name."""
    table = syscalls().load_arch_table(ARCHITECTURES[machine][0])
    return {name: number for name, number in table.items() if number <= table[NEWEST_CALL]}


def program(machine: str, watched: Collection[str], signals: Collection[signal.Signals]) -> bytes:
    """Compiles a filter that stops the watched calls, and any call or architecture that is not known."""
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)

    def argument(index: int, half: int = 0) -> Instruction:
        return _LOAD, 0, 0, _ARGUMENTS + 8 * index + 4 * half

    handled = [each for number in signals for each in ((_IF_EQUAL, 0, 1, number), notify)]
    conditional: Mapping[str, list[Instruction]] = {
        "sendto": [argument(5), (_IF_EQUAL, 0, 1, 0), allow, notify],  # With no address, it is connected.
        "sendmsg": [argument(2), (_IF_ANY_BIT, 0, 1, HANDOVER), allow, notify],
        **{name: [argument(at), *handled, allow] for name, at in {"rt_sigaction": 0, **SENDING}.items()},
        # io_uring opens files with no system call. Programs do without it, as they must on older kernels.
        "io_uring_setup": [(_RETURN, 0, 0, _FAIL | errno.ENOSYS)],
    }
    known = numbers(machine)
    code = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, ARCHITECTURES[machine][1]), notify]
    code.append((_LOAD, 0, 0, _NUMBER))
    for name, body in conditional.items():
        code += [(_IF_EQUAL, 0, len(body), known[name]), *body]
    allowed = {number for name, number in known.items() if name not in watched}
    for number in range(max(allowed) + 1):  # Each run of numbers that fare alike ends in one comparison.
        if (number in allowed) != (number + 1 in allowed):
            code += [(_IF_AT_LEAST, 1, 0, number + 1), allow if number in allowed else notify]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in [*code, notify])


def install(code: bytes, call: int) -> int:
    """Filters this thread and all that it starts, and returns the listener. `call` is seccomp's number."""
    instructions = ctypes.create_string_buffer(code)
    filter_ = struct.pack("HP", len(code) // 8, ctypes.addressof(instructions))
    _LIBC.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    for flags in _NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER:  # The first needs Linux 5.19.
        if (listener := int(_LIBC.syscall(call, _SET_MODE_FILTER, flags, filter_))) >= 0:
            return listener
    raise _last_error()


class Listener:
    def __init__(self, descriptor: int) -> None:
        self.was_interrupted = False  # Whether a signal has ended a call's wait before the call was made.
        self._descriptor = descriptor
        with suppress(OSError):  # From Linux 6.6, a caller can hand its core straight to the listener.
            fcntl.ioctl(descriptor, _SET_FLAGS, _SYNC_WAKE_UP)

    def calls(self) -> Iterator[tuple[int, int, int, int, Arguments]]:
        """Gives each stopped call's id, thread, number, architecture and arguments, until none can come."""
        empty, last = bytes(_NOTIFICATION.size), None
        while True:
            try:
                received = fcntl.ioctl(self._descriptor, _RECEIVE, empty)
            except InterruptedError:
                continue
            except FileNotFoundError:
                if self._has_no_callers():
                    os.close(self._descriptor)
                    return
                self.was_interrupted = True
                continue
            identity, thread, number, architecture, *arguments = _NOTIFICATION.unpack(received)
            if last is not None and identity != last + 1:  # The ids count up, and one was withdrawn.
                self.was_interrupted = True
            last = identity
            yield identity, thread, number, architecture, arguments

    def resume(self, identity: int) -> bool:
        """Lets a call go on, and says whether its thread was still waiting."""
        try:
            fcntl.ioctl(self._descriptor, _SEND, _RESPONSE.pack(identity, 0, 0, _CONTINUE))
        except FileNotFoundError:
            self.was_interrupted = True
            return False
        return True

    def _has_no_callers(self) -> bool:
        watch = select.poll()
        watch.register(self._descriptor, select.POLLHUP)
        return bool(watch.poll(0))


class Memory:
    """Reads and writes the memory of threads whose calls are stopped."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_PAGE)
        self._ours = (ctypes.c_size_t * 2)(ctypes.addressof(self._buffer), _PAGE)
        self._theirs = (ctypes.c_size_t * 2)()
        self._read = _LIBC.process_vm_readv

    def read(self, thread: int, address: int, size: int) -> bytes:
        self._theirs[0], self._theirs[1] = address, size
        if (count := self._read(thread, self._ours, 1, self._theirs, 1, 0)) < 0:
            raise _last_error()
        return ctypes.string_at(self._buffer, count)

    def words(self, thread: int, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"={count}Q", self.read(thread, address, 8 * count))

    def string(self, thread: int, address: int) -> bytes:
        """Reads up to a null, or at least PATH_MAX bytes. No read crosses into the next page."""
        text, theirs = b"", self._theirs
        while len(text) < PATH_MAX:
            theirs[0], theirs[1] = address, (size := min(_PAGE - address % _PAGE, _USUAL_LENGTH))
            if self._read(thread, self._ours, 1, theirs, 1, 0) < 0:
                raise _last_error()
            if len(part := self._buffer.value) < size:
                return text + part
            text, address = text + part[:size], address + size
        return text

    def write(self, thread: int, address: int, data: bytes) -> None:
        """Writes as a debugger does, and so to a constant too."""
        with open(f"/proc/{thread}/mem", "r+b", buffering=0) as memory:  # noqa: PTH123
            os.pwrite(memory.fileno(), data, address)


def _last_error() -> OSError:
    return OSError(number := ctypes.get_errno(), os.strerror(number))
