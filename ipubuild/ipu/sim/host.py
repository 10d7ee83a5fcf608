"""The host's part of a run: it checks the inputs, takes its steps, and looks up embeddings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.formats import DTYPES, LARGEST_FP16, PANEL_BYTES, from_panels
from ipubuild.ipu.package import steps
from ipubuild.ipu.package.host import Host, Lookup
from ipubuild.ipu.package.program import Package, Port

Arrays = dict[str, NDArray[Any]]
Written = dict[tuple[str, str], NDArray[Any]]  # What the host writes, by the names of the port and the array.


def host_values(package: Package, inputs: Mapping[str, NDArray[Any]]) -> Arrays:
    """All that the host knows before the device starts."""
    host = package.program.host
    wanted = {each.name: list(each.shape) for each in host.inputs}
    given = {name: list(array.shape) for name, array in inputs.items()}
    if given != wanted:
        raise BuildError(f"The package takes {wanted}, and was given {given}.")
    values = dict(inputs)
    for each in host.inputs:
        if fault := each.fault(values[each.name]):
            raise BuildError(f"The input {each.name} holds {fault}.")
        if each.kind == "mask":
            values[each.name] = np.maximum(values[each.name], -LARGEST_FP16)
    values = steps.run(host.steps, values)
    return values | {
        each.name: _rows(host, each, package.weights[each.table], values) for each in host.lookups
    }


def port_values(package: Package, values: Arrays) -> Written:
    ports = [step for step in package.program.steps if isinstance(step, Port) and step.direction == "input"]
    return {
        (port.name, name): _stored(port, name, values[name], package.version)
        for port in ports
        for name in port.names
    }


def _stored(port: Port, name: str, array: NDArray[Any], version: int) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        stored = array.astype(DTYPES[port.precision])
    # Before version 3, the host's masks became minus infinity here.
    overflows = stored == np.inf if version < 3 else np.isinf(stored)
    if overflows.any() and np.isfinite(array[overflows]).any():
        raise BuildError(f"{name} overflows: it has a value that {port.precision.upper()} cannot hold.")
    return stored


def _rows(host: Host, lookup: Lookup, blob: NDArray[Any], inputs: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    known = [*(inputs[name].ravel().astype(np.int64) for name in lookup.inputs), lookup.constants]
    numbers = np.concatenate(known)[lookup.indices]
    if len(outside := numbers[(numbers < 0) | (numbers >= lookup.rows)]):
        names = [name for each in lookup.inputs for name in sorted(steps.origins(host.steps, each)) or [each]]
        raise BuildError(
            f"The input {' or '.join(names)} holds {outside[0]}, and the table of "
            f"{lookup.name.rpartition(':')[0]} has the rows 0 to {lookup.rows - 1}."
        )
    panels = blob.reshape(-1, lookup.rows, PANEL_BYTES)[:, numbers]
    return from_panels(panels.view(DTYPES[lookup.precision]), len(numbers), lookup.columns)
