"""Runs a package on many inputs, side by side."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ipubuild.machine import cores, memory
from ipubuild.package.program import Package
from ipubuild.sim.device import Device
from ipubuild.sim.host import Arrays, port_values

_MAX_DEVICES = 4
_DEVICE_BYTES = 1 << 30  # A full device takes a little less.
_OTHER_BYTES = 1 << 30  # For the package, the inputs and the rest of the build.


class Simulator:
    """Loads a device only when all that it has are busy, and keeps it for later runs."""

    def __init__(self, package: Package, refill: bool = False) -> None:
        self._package, self._refill = package, refill
        self._idle: list[Device] = []

    def run(self, batches: Sequence[Arrays]) -> Iterator[Arrays]:
        """Each batch's outputs, in order."""
        for inputs in batches:  # An index that is out of range must not wait for the runs before it.
            port_values(self._package, inputs)
        fitting = max(1, (memory() - _OTHER_BYTES) // _DEVICE_BYTES)
        with ThreadPoolExecutor(min(_MAX_DEVICES, cores(), fitting)) as pool:
            yield from pool.map(self._run, batches)

    def _run(self, inputs: Arrays) -> Arrays:
        try:
            device = self._idle.pop()
        except IndexError:
            device = Device(self._package, self._refill)
        try:
            return device.run(inputs)
        finally:
            self._idle.append(device)


def simulate(package: Package, batches: Sequence[Arrays], refill: bool = False) -> Iterator[Arrays]:
    return Simulator(package, refill).run(batches)
