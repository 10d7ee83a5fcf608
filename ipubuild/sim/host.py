"""The host's part of a run: it checks the inputs, and looks up embeddings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipubuild.errors import BuildError
from ipubuild.package.host import Lookup
from ipubuild.package.program import Package
from ipubuild.target.formats import LARGEST_FP16, from_panels

Arrays = dict[str, NDArray[Any]]


def port_values(package: Package, inputs: Mapping[str, NDArray[Any]]) -> Arrays:
    """What to write to each input port."""
    host = package.program.host
    wanted = {each.name: list(each.shape) for each in host.inputs}
    given = {name: list(array.shape) for name, array in inputs.items()}
    if given != wanted:
        raise BuildError(f"The package takes {wanted}, and was given {given}.")
    values = dict(inputs)
    for each in host.inputs:
        if each.kind == "integer" and values[each.name].dtype.kind not in "biu":
            raise BuildError(f"The input {each.name} takes integers, not {values[each.name].dtype}.")
        if each.kind == "mask":
            values[each.name] = np.maximum(values[each.name], -LARGEST_FP16)
    return values | {each.name: _rows(each, package.weights[each.table], inputs) for each in host.lookups}


def _rows(lookup: Lookup, blob: NDArray[Any], inputs: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    known = [*(inputs[name].ravel().astype(np.int64) for name in lookup.inputs), lookup.constants]
    numbers = np.concatenate(known)[lookup.indices]
    if len(outside := numbers[(numbers < 0) | (numbers >= lookup.rows)]):
        raise BuildError(
            f"The input {' or '.join(lookup.inputs)} holds {outside[0]}, and the table of "
            f"{lookup.name.rpartition(':')[0]} has the rows 0 to {lookup.rows - 1}."
        )
    panels = blob.view("<f2").reshape(-1, lookup.rows, 16)[:, numbers]
    return from_panels(panels, len(numbers), lookup.columns)
