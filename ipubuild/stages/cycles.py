"""What a search learns of a candidate."""

from ipubuild.compiler.capacity import NoRoom, Shortage
from ipubuild.package.costs import modelled_cycles
from ipubuild.package.program import Program


def cycles(program: Program, unfit: dict[str, Shortage]) -> int:
    for shortage in unfit.values():
        raise NoRoom(shortage)
    return modelled_cycles(program)
