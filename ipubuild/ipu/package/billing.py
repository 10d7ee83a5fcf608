"""Bills each step's cycles, and each port's bytes, to the operations whose work it does."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from attrs import astuple, frozen

from ipubuild.ipu.chip import chip, cycles, formulas
from ipubuild.ipu.chip.chip import Ints, round_up, total_by
from ipubuild.ipu.chip.exchange import price
from ipubuild.ipu.chip.formats import BYTES
from ipubuild.ipu.package import costs
from ipubuild.ipu.package.program import Block, Calls, Package, Phase, Port, Transfers


@frozen
class Cost:
    """`at_peak` is the cycles that the `macs` would take if every tile worked at its peak."""

    compute: int = 0
    exchange: int = 0
    macs: int = 0
    at_peak: float = 0
    host_bytes: int = 0

    @property
    def cycles(self) -> int:
        return self.compute + self.exchange

    @property
    def peak_use(self) -> float | None:
        return self.at_peak / self.cycles if self.macs and self.cycles else None

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def apportioned(total: int, weights: Sequence[int]) -> list[int]:
    """Divides `total` into whole parts that add up to it. The largest remainders are rounded up."""
    weights = weights if sum(weights) > 0 else [1] * len(weights)
    whole = sum(weights)
    parts = [total * weight // whole for weight in weights]
    order = sorted(range(len(weights)), key=lambda index: -(total * weights[index] % whole))
    for index in order[: total - sum(parts)]:
        parts[index] += 1
    return parts


def port_bytes(package: Package) -> Iterator[tuple[Port, int]]:
    """Yields each port with the bytes of the values that pass it in one run."""
    for block in package.program.blocks:
        for port in (step for step in block.steps if isinstance(step, Port)):
            passes = len(port.names) if port.arrays else block.count
            yield port, BYTES[port.precision] * math.prod(port.shape) * passes


class Billing:
    """A site belongs to the operation that it is named after, unless the package says otherwise."""

    def __init__(self, package: Package) -> None:
        self._package, self._tiles = package, package.program.tiles
        self._macs = {each.name: each.macs for each in package.operations}
        self._sums = {site: each.name for each in package.operations for site in each.sums}
        self._ports = {port: each.name for each in package.operations for port in each.ports}

    def steps(self) -> Iterator[tuple[str, Block, Cost]]:
        """Yields each operation's part of each step. Their cycles add up to the program's."""
        for block, step, total in costs.timeline(self._package.program):
            weights = self._of_phase(step) if isinstance(step, Phase) else self._of_calls(step)
            for name, part in zip(weights, apportioned(total, [*weights.values()]), strict=True):
                yield name, block, Cost(exchange=part) if isinstance(step, Phase) else Cost(compute=part)

    def products(self) -> Iterator[tuple[str, Block, Cost]]:
        """Yields each operation's arithmetic. If its GEMMs differ in precision, their sizes set its peak."""
        for block in self._package.program.blocks:
            sizes: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(chip.MACS, 0.0))
            for step in block.steps:
                if isinstance(step, Calls) and step.kernel.kind == "gemm":
                    named = _arguments(step)
                    size = (named["rows"].astype(float) * named["columns"] * named["left_columns"]).sum()
                    sizes[self._named(step.site)]["fp8" if "fp8" in step.kernel.name else "fp16"] += size
            for name, called in sizes.items():
                macs, whole = self._macs.get(name, 0) * block.count, max(1, sum(called.values()))
                each = sum(size / whole / chip.MACS[precision] for precision, size in called.items())
                yield name, block, Cost(macs=macs, at_peak=float(macs * each / self._tiles))

    def ports(self) -> Iterator[tuple[str, Cost]]:
        """Yields each port's bytes, under its own name if no operation claims it."""
        for port, size in port_bytes(self._package):
            yield self._ports.get(port.name, port.name), Cost(host_bytes=size)

    def _named(self, site: str) -> str:
        """Centring adds operations whose names are those of the model's own, with `~` and a suffix."""
        name = site.rpartition(":")[0]
        own = name.partition("~")[0]
        return own if name not in self._macs and own in self._macs else name

    def _of_phase(self, phase: Phase) -> dict[str, int]:
        """Operations share a phase in proportion to the time that each would need on its busiest lane."""
        lanes: dict[str, Ints] = defaultdict(lambda: np.zeros((2, self._tiles), np.int64))
        for each in phase.transfers:
            site = each.site or phase.site
            lanes[self._sums.get(site) or self._named(site)] += _lanes(each, self._tiles)
        return {name: int(busy.max()) for name, busy in lanes.items()}

    def _of_calls(self, calls: Calls) -> dict[str, int]:
        """A kernel that also adds up a product's partials bills the product what a sum alone would cost."""
        own, product, named = self._named(calls.site), self._sums.get(calls.site), _arguments(calls)
        if product in (None, own) or not {"rows", "columns", "count"} <= named.keys():
            return {own: 1}
        whole = int(formulas.priced(calls.kernel, calls.arguments, calls.addresses).max())
        alone = cycles.partial_sum(named["rows"] * round_up(named["columns"], 16), named["count"])
        summing = min(whole, int(alone.max()))
        return {str(product): summing, own: whole - summing}


def _arguments(calls: Calls) -> dict[str, Ints]:
    return dict(zip(dict(calls.kernel.arguments), calls.arguments.T.astype(np.int64), strict=True))


def _lanes(transfers: Transfers, tiles: int) -> Ints:
    """Counts the cycles for which each tile sends, and those for which it receives."""
    times, receivers = price(transfers.words, transfers.paired), transfers.receivers
    heard = total_by(transfers.audience, times, len(receivers)).repeat(receivers.shape[1])
    return np.array([total_by(transfers.sender, times, tiles), total_by(receivers.ravel(), heard, tiles)])
