"""Places a low program. If it does not fit, that is the result, so that leaner plans can follow."""

from ipubuild.core.declare.results import note
from ipubuild.ipu.compiler.backend import place as backend
from ipubuild.ipu.compiler.backend.placement import Placement
from ipubuild.ipu.compiler.capacity import NoRoom, Shortage
from ipubuild.ipu.compiler.low.ir import Low


def place(low: Low, code_elements: int) -> Placement | Shortage:
    try:
        return backend.place(low, code_elements)
    except NoRoom as error:
        note("it does not fit")
        return error.shortage
