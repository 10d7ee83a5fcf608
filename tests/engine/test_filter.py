"""The seccomp filter, run here by an interpreter, so that Arm's is tested too."""

import signal
import struct

import pytest
from system_calls import syscalls

from ipubuild.core.trace import seccomp
from ipubuild.core.trace.tracer import Tracer

ALLOW, NOTIFY, NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x50026
WATCHED = Tracer("", ()).handlers()
# From the kernel's headers.
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
OPENAT, READ = {"x86_64": 257, "aarch64": 56}, {"x86_64": 0, "aarch64": 63}


def outcome(machine, call, *arguments, architecture=None):
    number = seccomp.numbers(machine).get(call, call)
    given = [*arguments, *[0] * (6 - len(arguments))]
    data = struct.pack("=IIQ6Q", number, architecture or ARCHITECTURES[machine], 0, *given)
    code = list(struct.iter_unpack("=HBBI", seccomp.program(machine, WATCHED, [signal.SIGCHLD])))
    at = loaded = 0
    while True:
        operation, if_true, if_false, constant = code[at]
        if operation == 0x06:
            return constant
        if operation == 0x20:
            (loaded,) = struct.unpack_from("=I", data, constant)
        else:
            holds = {0x15: loaded == constant, 0x35: loaded >= constant, 0x45: loaded & constant}[operation]
            at += if_true if holds else if_false
        at += 1


def test_every_watched_call_exists():
    assert set(WATCHED) <= set(syscalls().names())


@pytest.mark.parametrize("machine", ARCHITECTURES)
def test_it_stops_the_watched_calls_and_all_that_it_does_not_know(machine):
    known = seccomp.numbers(machine)
    assert (known["openat"], known["read"]) == (OPENAT[machine], READ[machine])
    names = {number: name for name, number in known.items()}
    for number in [*range(600), 0x40000000 + 2, 0xFFFFFFFF]:
        if (name := names.get(number)) not in ("sendto", "rt_sigaction", "io_uring_setup", *seccomp.SENDING):
            assert outcome(machine, number) == (NOTIFY if name is None or name in WATCHED else ALLOW), name
    assert outcome(machine, "read", architecture=0x40000003) == NOTIFY


@pytest.mark.parametrize("machine", ARCHITECTURES)
def test_some_calls_go_by_their_arguments(machine):
    assert [outcome(machine, "sendto", 3, 1, 1, 0, 1, size) for size in (0, 16)] == [ALLOW, NOTIFY]
    assert outcome(machine, "sendmsg", 3, 1, seccomp.HANDOVER) == ALLOW
    assert [outcome(machine, "rt_sigaction", each) for each in (signal.SIGINT, signal.SIGCHLD)] == [
        ALLOW,
        NOTIFY,
    ]
    assert outcome(machine, "io_uring_setup") == NO_SUCH_CALL
