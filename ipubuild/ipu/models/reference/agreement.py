"""How close a package's outputs are to the reference's, and whether that is close enough."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import asdict, frozen
from numpy.typing import NDArray

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.formats import LARGEST_FP16


@frozen
class Limits:
    min_cosine: float
    max_relative_error: float
    max_token_error: float
    max_error: float | None = None


@frozen
class Agreement:
    input: str
    output: str
    cosine: float
    error: float | None
    """The largest absolute error, or None if either side is not finite."""
    relative_error: float | None
    """The error's norm over the reference's, or None if that is not finite."""
    token_error: float = 0.0
    """The largest such error of a vector along the last axis, taken as no smaller than their RMS."""
    is_reference_finite: bool = True


def compare(
    labels: Sequence[str], outputs: Mapping[str, NDArray[Any]], expected: Mapping[str, NDArray[Any]]
) -> Iterator[Agreement]:
    """One for each row of each output's first axis. Rows past the labels go by the first label.

    For integers, the cosine is the share that is right, and the relative error the share that is not.
    """
    for name, wanted in expected.items():
        if outputs[name].size != wanted.size:
            raise BuildError(f"{name} is {list(outputs[name].shape)}, and should be {list(wanted.shape)}.")
        rows = len(wanted) if wanted.ndim > 1 else 1
        pairs = [np.asarray(side, np.float64).reshape(rows, -1) for side in (outputs[name], wanted)]
        for row, (got, want) in enumerate(zip(*pairs, strict=True)):
            label = labels[row] if row < len(labels) else labels[0]
            if outputs[name].dtype.kind != "f":  # Labels are no nearer for being neighbours.
                wrong = float((got != want).mean())
                yield Agreement(label, name, 1 - wrong, float(np.abs(got - want).max()), wrong)
                continue
            # What a mask has rightly hidden would swamp the errors of the rest.
            is_hidden = (want < -LARGEST_FP16) & np.isclose(got, want, 1e-5, 0)
            got, want = (np.where(is_hidden, 0, each) for each in (got, want))
            if not (np.isfinite(got).all() and np.isfinite(want).all()):
                yield Agreement(
                    label, name, -1.0, None, None, is_reference_finite=bool(np.isfinite(want).all())
                )
                continue
            size, right_size, missed = (float(np.linalg.norm(each)) for each in (got, want, got - want))
            cosine = min(1.0, got @ want / (size * right_size)) if size * right_size else float(not missed)
            relative = missed / right_size if right_size else None if missed else 0.0
            tokens = _token_error(got, want, wanted.shape[-1]) if right_size else 0.0
            yield Agreement(label, name, float(cosine), float(np.abs(got - want).max()), relative, tokens)


def _token_error(got: NDArray[Any], want: NDArray[Any], width: int) -> float:
    missed, sizes = (np.linalg.norm(each.reshape(-1, width), axis=1) for each in (got - want, want))
    return float((missed / np.maximum(sizes, np.sqrt(np.square(sizes).mean()))).max())


def judge(found: list[Agreement], limits: Limits) -> tuple[bool, str, dict[str, Any]]:
    """Whether it passes, a summary, and the details as JSON."""
    worst = min(found, key=lambda each: each.cosine)
    details: dict[str, Any] = {"lowest_cosine": worst.cosine, "rows": [asdict(each) for each in found]}
    for each in found:
        if each.error is None:
            where = "on the device alone" if each.is_reference_finite else "in the reference itself"
            summary = f"{each.output} holds a NaN or an infinity for {each.input}, {where}"
            return False, summary, details | {"largest_error": None, "largest_relative_error": None}
    error, furthest = max(each.error or 0 for each in found), max(found, key=_relative)
    limit = "" if limits.max_error is None else f" (at most {limits.max_error:g} allowed)"

    def place(each: Agreement) -> str:
        return each.input + f" in {each.output}" * any(other.output != each.output for other in found)

    summary = (
        f"lowest cosine {worst.cosine:.6f} on {place(worst)} (at least {limits.min_cosine:g} needed), "
        f"largest relative error {_relative(furthest):.4g} on {place(furthest)} "
        f"(at most {limits.max_relative_error:.4g} allowed), "
        f"largest absolute error {error:.4g}{limit}, over {len({each.input for each in found})} inputs"
    )
    passed = worst.cosine >= limits.min_cosine and _relative(furthest) <= limits.max_relative_error
    token = max(found, key=lambda each: each.token_error)
    if passed and token.token_error > limits.max_token_error:
        passed = False
        allowed = f"at most {limits.max_token_error:.4g} allowed"
        summary += f"\nOne token of {place(token)} is out by {token.token_error:.4g} ({allowed})."
    passed &= limits.max_error is None or error <= limits.max_error
    details |= {"largest_error": error, "largest_relative_error": furthest.relative_error}
    return passed, summary, details


def _relative(found: Agreement) -> float:
    return np.inf if found.relative_error is None else found.relative_error
