"""Einsum, as transposes, sums and matrix products of two operands at a time."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ipubuild.ipu.compiler.ops._base import require
from ipubuild.ipu.models.onnx.arrays import broadcast, gather, reduce, reshape, transpose
from ipubuild.ipu.models.onnx.patterns import recognised
from ipubuild.ipu.models.onnx.terms import MAX_AXES, Term

_ELLIPSIS = "".join(map(chr, range(MAX_AXES)))  # A label for each axis that "..." may stand for.


class _Labelled(NamedTuple):
    term: Term
    labels: str

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.term.shape, strict=True))

    def arranged(self, labels: str) -> Term:
        """With an axis for each of these labels, which has a size of 1 if it has no such axis."""
        turned = transpose(self.term, [self.labels.index(each) for each in labels if each in self.labels])
        return reshape(turned, [self.sizes.get(each, 1) for each in labels])

    def keeping(self, wanted: str) -> "_Labelled":
        """Summed along its other axes."""
        total = reduce(
            "sum", self.term, [axis for axis, each in enumerate(self.labels) if each not in wanted]
        )
        kept = _among(self.labels, wanted)
        return _Labelled(reshape(total, [self.sizes[each] for each in kept]), kept)


def _einsum(*terms: Term, equation: str) -> Term:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    is_sound = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", each) for each in (*given.split(","), wanted))
    require(
        is_sound and given.count(",") + 1 == len(terms), f"{equation!r} does not suit {len(terms)} operands"
    )
    operands = [_labelled(term, text) for term, text in zip(terms, given.split(","), strict=True)]
    if not arrow:
        wanted = "..." + "".join(
            sorted(each for each, count in Counter(given).items() if count == 1 and each.isalpha())
        )
    every = "".join(each.labels for each in operands)
    wanted = wanted.replace("...", _among(_ELLIPSIS, every))
    require(
        len({*wanted} & {*every}) == len(wanted),
        f"{equation!r} names an axis of its result twice, or only there",
    )
    result = operands[0]
    for index, operand in enumerate(operands[1:], 2):
        result = _product(result, operand, wanted + "".join(each.labels for each in operands[index:]))
    return result.keeping(wanted).arranged(wanted)


def _labelled(x: Term, text: str) -> _Labelled:
    """A label that comes twice takes the diagonal."""
    labels = text.replace("...", _ELLIPSIS[MAX_AXES - max(0, x.rank - len(text) + 3) :])
    require(len(labels) == x.rank, f"{text!r} does not name the axes of {list(x.shape)}")
    while twice := [axis for axis, each in enumerate(labels) if each in labels[axis + 1 :]]:
        pair = [twice[0], labels.rindex(labels[twice[0]])]
        others, size = [axis for axis in range(x.rank) if axis not in pair], x.shape[pair[0]]
        square = reshape(transpose(x, pair + others), (size * size, *(x.shape[axis] for axis in others)))
        x = gather(square, x.terms.arange(0, size * size, size + 1), 0)
        labels = "".join(labels[axis] for axis in (pair[0], *others))
    return _Labelled(x, labels)


def _product(x: _Labelled, y: _Labelled, wanted: str) -> _Labelled:
    x, y = x.keeping(wanted + y.labels), y.keeping(wanted + x.labels)
    shared = _among(x.labels, y.labels)
    batch, inner = _among(wanted, shared), _outside(shared, wanted)
    rows, columns = _outside(x.labels, shared), _outside(y.labels, shared)
    if not inner or not rows + columns:  # A matrix product would gain nothing, and be in FP16.
        labels = _among(wanted, x.labels + y.labels) + inner
        return _Labelled(x.arranged(labels) * y.arranged(labels), labels).keeping(wanted)
    depth = np.broadcast_shapes(*([each.sizes[label] for label in inner] for each in (x, y)))

    def matrices(operand: _Labelled, own: str) -> Term:
        leading, sizes = ([operand.sizes[label] for label in labels] for labels in (batch, own))
        whole = broadcast(operand.arranged(batch + own + inner), (*leading, *sizes, *depth))
        return reshape(whole, (*leading, math.prod(sizes), math.prod(depth)))

    count = len(batch)
    product = matrices(x, rows).apply(
        "matmul", transpose(matrices(y, columns), [*range(count), count + 1, count])
    )
    sizes = [(x.sizes | y.sizes)[label] for label in rows + columns]
    return _Labelled(reshape(recognised(product), (*product.shape[:count], *sizes)), batch + rows + columns)


def _among(labels: Sequence[str], others: str) -> str:
    return "".join(each for each in dict.fromkeys(labels) if each in others)


def _outside(labels: str, others: str) -> str:
    return "".join(each for each in labels if each not in others)


TABLE: dict[str, Callable[..., Any]] = {"Einsum": _einsum}
