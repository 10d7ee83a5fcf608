"""What a search learns of a candidate."""

from ipubuild.ipu.compiler.capacity import NoRoom, Shortage
from ipubuild.ipu.package.costs import modelled_cycles
from ipubuild.ipu.package.program import Program


def cycles(program: Program, unfit: dict[str, Shortage]) -> int:
    for shortage in unfit.values():
        raise NoRoom(shortage)
    return modelled_cycles(program)
