"""Measures the means of FP8 operands, and whether centring on them lowers the error of their products.

Each sample is judged with the mean of the others, since its own would flatter it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from attrs import define, field, frozen
from numpy.typing import NDArray

from ipubuild.compiler.graph import ir
from ipubuild.compiler.graph.biases import centrable
from ipubuild.compiler.graph.inputs import scaled
from ipubuild.models import means
from ipubuild.models.reference.fp32 import Array, Read, evaluate

LEAST_GAIN = 0.01  # The share of the error that centring must remove.
LEAST_GAIN_FOR_CYCLES = 0.05  # Likewise, where the device must subtract the mean.
# All samples count towards a mean. The error is measured on this much of each product.
_SAMPLES, _ROWS, _COLUMNS = 8, 32, 64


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
    return {
        name: _trial(
            [seen[product] for product in value.products if product in seen],
            LEAST_GAIN if value.source else LEAST_GAIN_FOR_CYCLES,
        )
        for name, value in values.items()
    }


@define
class _Product:
    """What one product has had in one iteration: the sum of its samples' means, and parts of its operands."""

    total: NDArray[np.float64] | float = 0.0
    count: int = 0
    samples: list[tuple[NDArray[np.float64], Array]] = field(factory=list)  # The mean, and some rows.
    weight: Array = field(init=False)

    def add(self, rows: Array, weight: Array) -> None:
        mean = rows.mean(axis=0, dtype=np.float64)
        self.total, self.count = self.total + mean, self.count + 1
        if len(self.samples) < _SAMPLES:
            self.samples.append((mean, _some(rows, _ROWS)))
            self.weight = _some(weight.T, _COLUMNS).T

    def errors(self) -> NDArray[np.float64]:
        """The squared error as it is, and centred."""
        errors = np.zeros(2)
        for mean, rows in self.samples if self.count > 1 else ():
            others = means.decode(means.encode((self.total - mean) / (self.count - 1)))
            # An error counts against the size of its row, so that a few loud rows do not decide.
            sizes = np.square(rows @ self.weight).sum(axis=1)
            sizes = np.maximum(sizes, np.median(sizes) or sizes.max() or 1)
            for index, left in enumerate((rows, rows - others)):
                lost = _rounded(left) @ _rounded(self.weight) - left @ self.weight
                errors[index] += np.mean(np.square(lost).sum(axis=1) / sizes)
        return errors


def _trial(products: list[list[_Product]], least_gain: float) -> Trial:
    """`products` read the same value. An iteration that gains nothing gets a mean of zero."""
    plain, centred = np.sum([[each.errors() for each in product] for product in products], axis=0).T
    vectors = [
        means.encode(np.asarray(each.total) / each.count * gains)
        for each, gains in zip(products[0], centred < plain, strict=True)
    ]
    change = math.sqrt(np.fmin(plain, centred).sum() / plain.sum()) - 1 if plain.sum() > 0 else 0
    return Trial(vectors, change, change <= -least_gain)


def _some(rows: Array, most: int) -> Array:
    """A copy of rows that are evenly spaced."""
    return np.asarray(rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)])


def _rounded(values: Array) -> Array:
    """To F143's precision, with any exponent: the scales are chosen later."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.round(fractions * 16) / 16, exponents), np.float32)
