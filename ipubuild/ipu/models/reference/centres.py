"""Measures the means of FP8 operands, and whether centring on them lowers the error of their products.

Each sample is judged with the mean of the others, since its own would flatter it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from attrs import define, field, frozen
from numpy.typing import NDArray

from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.biases import centrable
from ipubuild.ipu.compiler.graph.inputs import scaled
from ipubuild.ipu.models import means
from ipubuild.ipu.models.reference.fp32 import Array, Read, evaluate

LEAST_GAIN = 0.01  # The share of the error that centring must remove.
LEAST_GAIN_FOR_CYCLES = 0.05  # Likewise, where the device must subtract the mean.
# All samples count towards a mean. The error is measured on this much of each product.
_SAMPLES, _ROWS, _COLUMNS = 8, 64, 64
# Where most rows are alike, as padding is, their whole mean would harm the few others. A share may not.
_SHARES = tuple(eighths / 8 for eighths in range(9))
_POWER = 4
# A channel's mean counts only this many standard errors from zero: Student's t at 95%, for three samples.
_LEAST_T = 4.3
# The squared error that rounding adds, and the size that it follows on average. Luck lowers only the first.
_Errors = NDArray[np.float64]


@frozen
class Trial:
    """`means` has one for each iteration. `change` is what they do to the RMS error, as a share of it."""

    means: list[bytes]
    change: float
    is_worthwhile: bool


def measure(
    graph: ir.Graph, read: Read, batches: Iterable[tuple[Mapping[str, Array], int]], size: int = 1
) -> dict[str, Trial]:
    """For each centrable value. A batch of `size` samples comes with how many are not copies."""
    values, in_fp8 = centrable(graph), scaled(graph)
    operands = {product: name for name, value in values.items() for product in value.products}
    seen = {
        product: [_Product() for _ in range(values[name].count)]
        for product, name in operands.items()
        if product in in_fp8
    }
    calls: Counter[str] = Counter()

    def multiply(site: str, left: Array, right: Array) -> Array:
        if site in seen:
            product = seen[site][calls[site] % len(seen[site])]
            calls[site] += 1
            rows = left.reshape(-1, left.shape[-1])
            for sample in np.split(rows, size)[:real] if len(rows) % size == 0 else [rows]:
                product.add(sample, right[(0,) * (right.ndim - 2)])
        return left @ right

    for inputs, real in batches if values else ():  # noqa: B007
        evaluate(graph, read, inputs, multiply)
    trials = {}
    for name, value in values.items():
        products = [seen[product] for product in value.products if product in seen]
        trials[name] = _trial(products, LEAST_GAIN if value.source else LEAST_GAIN_FOR_CYCLES)
    return trials


@frozen
class _Sums:
    """Of the samples' means, by channel."""

    count: int = 0
    total: NDArray[np.float64] | float = 0.0
    squares: NDArray[np.float64] | float = 0.0

    def plus(self, mean: NDArray[np.float64], times: int = 1) -> "_Sums":
        return _Sums(self.count + times, self.total + times * mean, self.squares + times * np.square(mean))

    def shared_mean(self) -> NDArray[np.float64]:
        """Zero where the samples disagree, as on a photo's colour: other inputs could lie far from it."""
        mean = np.asarray(self.total) / self.count
        spread = self.squares / self.count - np.square(mean)
        is_shared = np.square(mean) * (self.count - 1) >= _LEAST_T**2 * spread
        return np.where(is_shared | (self.count == 1), mean, 0)


@define
class _Product:
    """What one product has had in one iteration: its samples' means, and parts of its operands."""

    sums: _Sums = _Sums()
    samples: list[tuple[NDArray[np.float64], Array]] = field(factory=list)  # The mean, and some rows.
    weight: Array = field(init=False)  # Some columns.
    energy: Array = field(init=False)  # Of each of the weight's rows.

    def add(self, rows: Array, weight: Array) -> None:
        mean = rows.mean(axis=0, dtype=np.float64)
        self.sums = self.sums.plus(mean)
        if len(self.samples) < _SAMPLES:
            self.samples.append((mean, _some(rows, _ROWS)))
        if self.sums.count == 1:
            self.weight, self.energy = _some(weight.T, _COLUMNS).T, np.einsum("kj,kj->k", weight, weight)

    def centred(self, share: float) -> Iterator[tuple[Array, Array]]:
        """Each sample's rows, and those less a share of the other samples' mean."""
        for mean, rows in self.samples if self.sums.count > 1 else ():
            yield rows, rows - means.decode(means.encode(share * self.sums.plus(mean, -1).shared_mean()))

    def growth(self, share: float) -> float:
        """A float's error follows its size. This sums how the rows grow, and the worst weigh the most."""
        total = 0.0
        for pair in self.centred(share):
            before, after = (np.square(rows, dtype=np.float64) @ self.energy for rows in pair)
            total += np.sum((after[before > 0] / before[before > 0]) ** _POWER)
        return total

    def error(self, share: float) -> _Errors:
        """Each row's is relative, so that loud rows do not decide."""
        total, weight = np.zeros(2), _rounded(self.weight)
        for rows, left in self.centred(share):
            sizes = np.square(rows @ self.weight).sum(axis=1)
            measured = np.square(_rounded(left) @ weight - left @ self.weight)
            lost = np.sum([measured, np.square(left) @ np.square(self.weight)], axis=2)
            total += np.mean(lost / np.maximum(sizes, np.median(sizes) or sizes.max() or 1), axis=1)
        return total


def _trial(products: list[list[_Product]], least_gain: float) -> Trial:
    """`products` read the same value."""
    vectors, before, after = zip(*map(_iteration, zip(*products, strict=True)), strict=True)
    without, centred = np.sum([before, after], axis=1)
    change = math.sqrt(max(centred / without)) - 1 if all(without > 0) else 0
    return Trial(list(vectors), change, change <= -least_gain)


def _iteration(products: Sequence[_Product]) -> tuple[bytes, _Errors, _Errors]:
    """The vector to subtract, which is zero if that gains nothing, and the error without it and with it."""
    share = min(_SHARES, key=lambda share: sum(each.growth(share) for each in products))
    errors = {each: np.sum([product.error(each) for product in products], axis=0) for each in (0, share)}
    share = min(errors, key=lambda each: errors[each][0])
    return means.encode(share * products[0].sums.shared_mean()), errors[0], errors[share]


def _some(rows: Array, most: int) -> Array:
    """A copy of rows that are evenly spaced."""
    return np.asarray(rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)])


def _rounded(values: Array) -> Array:
    """To F143's precision, with any exponent: the scales are chosen later."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.round(fractions * 16) / 16, exponents), np.float32)
