"""What the host takes for each run, and what it works out before and after the device."""

from typing import Literal

import numpy as np
from attrs import field, frozen

from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.chip.formats import LARGEST_FP16, Precision
from ipubuild.ipu.package.steps import Array, Ending, Step

InputKind = Literal["float", "integer", "mask"]


@frozen
class Input:
    """A `mask` is attention's additive one. Its values may go down to minus infinity.

    `type` is the one whose range it must keep to. With none, that is FP16 for floats, and int32 for integers.
    """

    name: str
    shape: tuple[int, ...]
    kind: InputKind = "float"
    type: str = ""
    takes_nan: bool = False

    def fault(self, array: Array) -> str | None:
        """What the array holds that this input cannot take."""
        low, high = array.min(), array.max()
        if self.kind == "integer":
            type = self.type or "int32"
            least, most = (0, 1) if type == "bool" else (np.iinfo(type).min, np.iinfo(type).max)
            if array.dtype.kind not in "biu":
                return f"{array.dtype} values; {self.name} takes integers"
            if outside := [each for each in map(int, (low, high)) if not least <= each <= most]:
                return f"{outside[0]}; {self.name} takes {type}, which is from {least} to {most}"
        elif np.isnan(high) and not self.takes_nan:
            return "a NaN"
        elif not self.type and (high > LARGEST_FP16 or (low < -LARGEST_FP16 and self.kind != "mask")):
            return f"a value beyond FP16's range of {LARGEST_FP16}"
        return None


@frozen
class Lookup:
    """Writes rows of `table`, a matrix in panel order that fills that weight blob, to the port `name`.

    The row numbers are the elements at `indices` of the integer `inputs` and then `constants`, end to end.
    """

    name: str
    table: str
    rows: int
    columns: int
    inputs: tuple[str, ...]
    constants: Ints
    indices: Ints
    precision: Precision = "fp16"


@frozen
class Host:
    """It takes its steps first. A lookup or a port reads a step's result as it would an input."""

    inputs: tuple[Input, ...] = ()
    lookups: tuple[Lookup, ...] = ()
    steps: tuple[Step, ...] = ()
    ending: Ending = field(factory=Ending)
