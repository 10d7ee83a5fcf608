"""Places a low program. If it does not fit, that is the result, so that leaner plans can follow."""

from ipubuild.compiler.backend import place as backend
from ipubuild.compiler.backend.placement import Placement
from ipubuild.compiler.capacity import NoRoom, Shortage
from ipubuild.compiler.low.ir import Low
from ipubuild.engine.declare.results import note


def place(low: Low, code_elements: int) -> Placement | Shortage:
    try:
        return backend.place(low, code_elements)
    except NoRoom as error:
        note("it does not fit")
        return error.shortage
