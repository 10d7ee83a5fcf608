"""What the host takes for each run, and what it works out before the device starts."""

from typing import Literal

from attrs import frozen

from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.package.steps import Step

InputKind = Literal["float", "integer", "mask"]


@frozen
class Input:
    """A `mask` is attention's additive one. Its values may go down to minus infinity."""

    name: str
    shape: tuple[int, ...]
    kind: InputKind = "float"


@frozen
class Lookup:
    """Writes rows of `table`, an FP16 matrix in panel order that fills that weight blob, to the port `name`.

    The row numbers are the elements at `indices` of the integer `inputs` and then `constants`, end to end.
    """

    name: str
    table: str
    rows: int
    columns: int
    inputs: tuple[str, ...]
    constants: Ints
    indices: Ints


@frozen
class Host:
    """It takes its steps first. A lookup or a port reads a step's result as it would an input."""

    inputs: tuple[Input, ...] = ()
    lookups: tuple[Lookup, ...] = ()
    steps: tuple[Step, ...] = ()
