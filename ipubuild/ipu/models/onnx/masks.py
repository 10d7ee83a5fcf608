"""What is added to scores before a softmax. FP16 can hold neither a mask of -3.4e38 nor a score beside it."""

import functools
from collections.abc import Sequence

import numpy as np

from ipubuild.ipu.chip.formats import LARGEST_FP16
from ipubuild.ipu.models.onnx.arrays import reduce, select
from ipubuild.ipu.models.onnx.terms import Term
from ipubuild.ipu.package.steps import Array

SWAMPING = -(2.0**29)  # Added to a score in FP32, anything lower leaves nothing of it.


def levelled(addends: Sequence[Term], axis: int = -1) -> tuple[list[Term], Term | None]:
    """Addends with the same softmax. The host's become one, and the last, with each row's highest at zero.

    Where a finite mask hides every key, FP32 loses the rest and weighs those keys equally. So the other
    addends become zero there. The second result says which queries that spares, unless it spares all.
    `axis` is the softmax's, counted from the end.
    """
    parts = [part for each in addends for part in (each.operands if _has_learned_bias(each) else [each])]
    others = [each for each in parts if each.place not in ("constant", "host")]
    if len(others) == len(parts):
        return others, None
    mask = total([each for each in parts if each not in others])
    highest = reduce("max", mask, [axis] if mask.rank >= -axis else [])
    shift = select(mask.like(-np.inf).apply("less", highest), highest, 0)
    spared = mask.like(SWAMPING).apply("less", shift)
    if spared.is_static and spared.known().all():
        return [*others, mask - shift], None
    return [*(select(spared, each, 0) for each in others), mask - shift], spared


def total(terms: Sequence[Term]) -> Term:
    return functools.reduce(Term.__add__, terms)


def is_causal(mask: Term, queries: int, keys: int) -> bool:
    if mask.place != "constant" or mask.shape[-2:] != (queries, keys):
        return False
    return bool(np.where(np.tri(queries, keys), mask.known() == 0, mask.known() <= SWAMPING).all())


def is_mask(tensor: Array) -> bool:
    """Whether a float tensor of the file hides keys, or says which to hide."""
    low, high = float(tensor.min()), float(tensor.max())
    if low == 0 and (high == 1 or high >= LARGEST_FP16):
        return bool(((tensor == 0) | (tensor == high)).all())
    return low <= -LARGEST_FP16


def _has_learned_bias(addend: Term) -> bool:
    return addend.op == "add" and addend.place == "either"
