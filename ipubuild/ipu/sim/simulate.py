"""Runs a package on many inputs."""

import os
import threading
from collections.abc import Iterator, Sequence

from ipubuild.ipu.chip.chip import TILE_BYTES
from ipubuild.ipu.package.program import Package
from ipubuild.ipu.sim.device import Device
from ipubuild.ipu.sim.host import Arrays, host_values, port_values
from ipubuild.ipu.sim.memory import require_room


class Simulator:
    """Loads a device for the first run, and keeps it for later ones. Concurrent callers take turns."""

    def __init__(self, package: Package, refill: bool = False) -> None:
        require_room(package.program.tiles * TILE_BYTES)  # Before anything else can fail for want of it.
        self._package, self._refill = package, refill
        # By process: a forked one would share its parent's tiles, and might inherit a lock that is held.
        self._devices: dict[int, Device] = {}
        self._locks: dict[int, threading.Lock] = {}

    def run(self, batches: Sequence[Arrays]) -> Iterator[Arrays]:
        """Each batch's outputs, in order."""
        for inputs in batches:  # An index that is out of range must not wait for the runs before it.
            port_values(self._package, host_values(self._package, inputs))
        yield from map(self._run, batches)

    def _run(self, inputs: Arrays) -> Arrays:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            # A device is kept only if its run ends. A kernel that traps does not give back its stack.
            device = self._devices.pop(os.getpid(), None) or Device(self._package, self._refill)
            outputs = device.run(inputs)
            self._devices[os.getpid()] = device
            return outputs
