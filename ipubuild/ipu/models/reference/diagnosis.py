"""Judges each operator of a running package alone: against FP32, on the operands that it really had."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
from attrs import define, field, frozen

from ipubuild.ipu.chip.formats import LARGEST_FP16
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.models.reference.calibration import rounded
from ipubuild.ipu.models.reference.fp32 import Array, Evaluator, Read

TOLERANCE = 0.03  # Absolute and relative.
FP8_STEP = 0.125  # Attention rounds values of its own to FP8, where the reference may round the other way.
MOST_FP8_LOSS = 0.25  # With a scale that suits it, a product loses a few hundredths.


@frozen
class Finding:
    """`error` is the worst element's, as a share of what it is allowed. FP8 itself may be the `fault`."""

    operator: str
    iteration: int
    error: float
    fault: str | None
    is_of_fp8: bool


class _Found(Exception):
    pass


@define
class Diagnosis:
    """`trace` gives each operator's name, iteration and result. `scales` has the products that are in FP8."""

    trace: Iterator[tuple[str, int, Array]]
    scales: Mapping[str, int]
    findings: list[Finding] = field(factory=list)
    _losses: dict[str, float] = field(factory=dict)
    _next: tuple[str, int, Array] | None = None

    def run(self, graph: ir.Graph, read: Read, *runs: Mapping[str, Array]) -> list[Finding]:
        """It stops at the first fault."""
        evaluator = Evaluator(graph, read, self._multiply, self._observe)
        with suppress(_Found), np.errstate(all="ignore"):
            for inputs in runs:
                evaluator.together([inputs])
        return self.findings

    def _multiply(self, site: str, left: Array, right: Array) -> Array:
        exact = left @ right
        if site not in self.scales:
            return exact
        left, right = (rounded(side, self.scales[site]) for side in (left, right))
        product = left @ right
        self._losses[site] = float(np.linalg.norm(product - exact) / (np.linalg.norm(exact) or 1))
        return product

    def _observe(self, node: ir.Apply, expected: Array) -> Array:
        losses, self._losses = self._losses, {}
        self._next = self._next or next(self.trace, None)
        if not self._next or self._next[0] != node.name:  # The device does not compute it.
            return expected
        (_, iteration, got), self._next = self._next, None
        tolerance = FP8_STEP if losses and node.op == "attention" else TOLERANCE
        # FP16 partial sums are as large as a row's other elements, even where they cancel.
        size = np.maximum(1, np.sqrt(np.square(expected).mean(axis=-1, keepdims=True))) + np.abs(expected)
        errors = np.nan_to_num(np.abs(got - expected) / (tolerance * size), nan=np.inf, posinf=np.inf)
        clipped = np.maximum(expected, -LARGEST_FP16)  # As the host clips a mask.
        errors[(got == expected) | (got == clipped)] = 0
        fault, at = None, np.unravel_index(errors.argmax(), errors.shape)
        if errors[at] > 1:
            fault = f"{np.count_nonzero(errors > 1):,} of {errors.size:,} elements are wrong. "
            fault += f"At {list(map(int, at))} it has {got[at]:.5g}, and FP32 gives {expected[at]:.5g}."
            if not np.isfinite(expected[at]):
                fault += " So its operands are at fault: FP16 may have made one of them zero."
        elif losses and losses[site := max(losses, key=losses.__getitem__)] > MOST_FP8_LOSS:
            scale = self.scales[site]
            fault = f"FP8 at scale {scale:+} puts {site} out by {losses[site]:.0%}. Calibrate again."
        self.findings.append(
            Finding(node.name, iteration, float(errors[at]), fault, bool(fault and errors[at] <= 1))
        )
        if fault:
            raise _Found
        return got
