"""Schedules a placed program, or passes on why there is none."""

from attrs import frozen

from ipubuild.core import codec
from ipubuild.core.declare.results import Memo, note
from ipubuild.ipu.compiler.backend import schedule as backend
from ipubuild.ipu.compiler.backend.phases import Bookings, Times
from ipubuild.ipu.compiler.backend.placement import Placement
from ipubuild.ipu.compiler.capacity import NoRoom, Shortage
from ipubuild.ipu.compiler.low.ir import Low
from ipubuild.ipu.package.host import Host
from ipubuild.ipu.package.program import Program, Room

_NOTHING = Program(0, 0, 0, 0, (), (), (), Host())


@frozen
class Scheduled:
    """`unfit` is empty, or else it has one entry, and the program is empty."""

    program: Program
    room: Room
    unfit: dict[str, Shortage]


def schedule(low: Low, placement: Placement | Shortage, memo: Memo) -> Scheduled:
    bookings = Bookings(codec.decode(memo.data, Times) if memo.data else {})
    try:
        if isinstance(placement, Shortage):
            raise NoRoom(placement)
        program = backend.schedule(low, placement, bookings)
    except NoRoom as error:
        return Scheduled(_NOTHING, _NOTHING.room(), {"shortage": error.shortage})
    if booked := bookings.used.keys() - bookings.earlier.keys():
        memo.data = codec.encode(bookings.used, Times)
    note(f"{len(booked)} of {len(bookings.used)} phases booked anew")
    return Scheduled(program, program.room(), {})
