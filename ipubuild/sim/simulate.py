"""Runs a package on many inputs, side by side."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ipubuild.machine import cores, memory
from ipubuild.package.program import Package
from ipubuild.sim.device import Device
from ipubuild.sim.host import Arrays

_MAX_DEVICES = 4
_DEVICE_BYTES = 1 << 30  # A full device takes a little less.
_OTHER_BYTES = 1 << 30  # For the package, the inputs and the rest of the build.


def simulate(package: Package, batches: Sequence[Arrays], refill: bool = False) -> Iterator[Arrays]:
    """Each batch's outputs, in order. Every thread loads a device once and keeps it."""
    local = threading.local()

    def run(inputs: Arrays) -> Arrays:
        if not hasattr(local, "device"):
            local.device = Device(package, refill)
        device: Device = local.device
        return device.run(inputs)

    fitting = max(1, (memory() - _OTHER_BYTES) // _DEVICE_BYTES)
    with ThreadPoolExecutor(min(_MAX_DEVICES, cores(), fitting)) as pool:
        yield from pool.map(run, batches)
