"""Runs a package on many inputs."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from ipubuild.ipu.chip.chip import TILE_BYTES
from ipubuild.ipu.package import decoding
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
        self._devices: dict[int, tuple[Device, list[Arrays]]] = {}  # With the runs that made its state.
        self._locks: dict[int, threading.RLock] = {}

    def run(self, batches: Sequence[Arrays]) -> Iterator[Arrays]:
        """Each batch's outputs, in order. Each starts with no state. A decoder's may have many tokens."""
        taken = [each.name for each in self._package.program.host.inputs]
        sequences = [decoding.runs(inputs, taken) for inputs in batches]
        for inputs in chain.from_iterable(sequences):  # An index out of range must not wait for other runs.
            port_values(self._package, host_values(self._package, inputs))
        expected = sum(map(len, sequences))
        for runs in sequences:
            with self.lock():
                outputs = [*self.in_turn(runs, expected)]
            expected -= len(runs)
            yield decoding.joined(outputs)

    def in_turn(self, runs: Iterable[Arrays], expected: int = 1) -> Iterator[Arrays]:
        """The first run starts with no state, and each of the others with that of the one before it.

        `expected` is a guess at the runs to come, by which the device decides whether to build native code.
        """
        earlier: list[Arrays] = []
        return (self._run(inputs, earlier, expected - len(earlier)) for inputs in runs)

    def lock(self) -> threading.RLock:
        """Whoever holds it has the device to themselves."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _run(self, inputs: Arrays, earlier: list[Arrays], expected: int) -> Arrays:
        with self.lock():
            # A device is kept only if its run ends. A kernel that traps does not give back its stack.
            kept = self._devices.pop(os.getpid(), None)
            device, seen = kept or (Device(self._package, self._refill, expected), None)
            device.expect(expected)
            if seen is not earlier:  # The state is another caller's.
                device.clear()
                for each in earlier:
                    device.run(each)
            outputs = device.run(inputs)
            earlier.append(inputs)
            self._devices[os.getpid()] = device, earlier
            return outputs
