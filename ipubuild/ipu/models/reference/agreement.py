"""How close a package's outputs are to the reference's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.formats import LARGEST_FP16
from ipubuild.ipu.models.inputs.pooling import pooled
from ipubuild.ipu.models.inputs.preparation import Prepared
from ipubuild.ipu.models.inputs.samples import Batch

Array = NDArray[Any]
_MOST_SHOWN = 8  # Values of one row.


@frozen
class Labels:
    """How many a row has, each of so many `classes`, and how many are `wrong`. `fault` shows the first."""

    count: int
    classes: int
    wrong: int
    fault: str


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
    values: str = ""
    """Shows the row, or its worst element."""
    labels: Labels = Labels(0, 0, 0, "")


def delivered(outputs: Mapping[str, Array], batch: Batch, preparation: Prepared) -> dict[str, Array]:
    """What a user would get: pooled, and without the copies that fill a batch."""
    size = len(next(iter(batch.inputs.values()))) if preparation else None
    found = pooled(outputs, batch.mask, preparation)
    return {name: each[: len(batch.labels)] if len(each) == size else each for name, each in found.items()}


def compare(
    labels: Sequence[str],
    outputs: Mapping[str, Array],
    expected: Mapping[str, Array],
    mask: Array | None = None,
) -> Iterator[Agreement]:
    """One for each row of each output's first axis. Rows past the labels go by the first label.

    Of an output with a vector for each token, only the tokens that `mask` has count, if it has any.
    """
    for name, wanted in expected.items():
        if outputs[name].size != wanted.size:
            raise BuildError(f"{name} is {list(outputs[name].shape)}, and should be {list(wanted.shape)}.")
        sides = np.atleast_2d(outputs[name].reshape(wanted.shape), wanted)
        for row, (got, want) in enumerate(zip(*sides, strict=True)):
            if mask is not None and want.shape[:-1] == mask.shape[1:] and mask[row : row + 1].any():
                got, want = got[mask[row]], want[mask[row]]
            of_row = _of_floats if got.dtype.kind == "f" else _of_integers
            yield of_row(
                labels[row] if row < len(labels) else labels[0], name, got.astype(float), want.astype(float)
            )


def _of_integers(label: str, name: str, got: Array, want: Array) -> Agreement:
    """Labels are no nearer for being neighbours, so the cosine is the share that is right."""
    wrong, values = int(np.count_nonzero(got != want)), _values(got, want)
    share, labels = wrong / got.size, Labels(got.size, 2, wrong, values)
    return Agreement(
        label, name, 1 - share, float(np.abs(got - want).max()), share, values=values, labels=labels
    )


def _of_floats(label: str, name: str, got: Array, want: Array) -> Agreement:
    labels = _labels(got, want)
    # What a mask has rightly hidden would swamp the errors of the rest.
    is_hidden = (want < -LARGEST_FP16) & np.isclose(got, want, 1e-5, 0)
    got, want = (np.where(is_hidden, 0, each) for each in (got, want))
    if not (np.isfinite(got).all() and np.isfinite(want).all()):
        return Agreement(label, name, -1.0, None, None, is_reference_finite=bool(np.isfinite(want).all()))
    size, right_size, missed = (float(np.linalg.norm(each)) for each in (got, want, got - want))
    cosine = (
        min(1.0, float(np.vdot(got, want)) / (size * right_size)) if size * right_size else float(not missed)
    )
    relative = missed / right_size if right_size else None if missed else 0.0
    tokens, error = _token_error(got, want) if right_size else 0.0, float(np.abs(got - want).max())
    return Agreement(label, name, cosine, error, relative, tokens, True, _values(got, want), labels)


def _token_error(got: Array, want: Array) -> float:
    missed, sizes = (np.linalg.norm(each, axis=-1) for each in (got - want, want))
    return float(np.max(missed / np.maximum(sizes, np.sqrt(np.square(sizes).mean()))))


def _labels(got: Array, want: Array) -> Labels:
    """The classes are the last axis, or the channels of an image. Of classes that tie, any is right."""
    got, want = (np.moveaxis(each, 0, -1) if each.ndim > 2 else each for each in (got, want))
    wrong = np.take_along_axis(want, got.argmax(-1, keepdims=True), -1) < want.max(-1, keepdims=True)
    at = np.unravel_index(wrong.argmax(), wrong.shape)[:-1]
    pair = [int(each[at].argmax()) for each in (got, want)]
    fault = (
        f"{f'at {[*map(int, at)]} ' * (wrong.size > 1)}has the label {pair[0]}, and should have {pair[1]}. "
        f"Their scores are {_listed(got[at][pair])}, and should be {_listed(want[at][pair])}"
    )
    return Labels(wrong.size, want.shape[-1], int(wrong.sum()), fault)


def _values(got: Array, want: Array) -> str:
    if got.size <= _MOST_SHOWN:
        return f"is {_listed(got)}, and should be {_listed(want)}"
    at = np.unravel_index(np.abs(got - want).argmax(), got.shape)
    return f"has {got[at]:.5g} at {[*map(int, at)]}, and should have {want[at]:.5g}"


def _listed(values: Array) -> str:
    return f"[{', '.join(f'{each:.5g}' for each in values.ravel())}]"
