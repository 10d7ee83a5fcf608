"""Ranks FP8 products by the error that each adds to the outputs, with all the others exact."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.models.reference.calibration import rounded
from ipubuild.ipu.models.reference.fp32 import Array, Read, evaluate

Outputs = dict[str, Array]
_LEFT = 0.5  # The share of the error that may stay.


def errors(
    graph: ir.Graph,
    read: Read,
    inputs: Mapping[str, Array],
    scales: Mapping[str, int],
    error: Callable[[Outputs, Outputs], float],
) -> Iterator[tuple[str, float]]:
    """`scales` has the products. `error` measures outputs against the exact ones."""
    exact = evaluate(graph, read, inputs)
    for name, scale in scales.items():

        def multiply(site: str, left: Array, right: Array, name: str = name, scale: int = scale) -> Array:
            return rounded(left, scale) @ rounded(right, scale) if site == name else left @ right

        yield name, error(evaluate(graph, read, inputs, multiply), exact)


def worst(found: Mapping[str, float]) -> list[str]:
    """The fewest products without which the error would halve. Independent errors add as squares."""
    rising = sorted(found, key=found.__getitem__)
    totals = [*accumulate(found[name] ** 2 for name in rising)]
    return [name for name, total in zip(rising, totals, strict=True) if total > _LEFT**2 * totals[-1]][::-1]
