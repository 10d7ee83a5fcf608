"""Recognises attention by its dataflow: softmax(q k^T x scale + masks) v."""

import functools
import math

import numpy as np
from attrs import evolve, frozen

from ipubuild.ipu.models.onnx import arrays
from ipubuild.ipu.models.onnx.arrays import broadcast, concat, reshape, select, transpose
from ipubuild.ipu.models.onnx.terms import Term, upstream
from ipubuild.ipu.package.steps import MOVES, Shape

_ADJUSTMENTS = ("add", "subtract", "multiply", "divide", "maximum", "select")
_DEEPEST = 12  # How many operators may lie between a product and its softmax.
_SWAMPING = -(2.0**41)  # Added in FP32 to any score that FP16 holds, this leaves nothing of it.
_BELOW_ANY_SCORE = -(2.0**20)
_LARGEST_BIAS = 16  # Up to here, FP16 rounds a number no more than it does a usual score.


@frozen
class _Scores:
    """`factors` are q and k, with the leading axes of the scores.

    A number that replaces scores is among the `masks`, as if it were added. `replaced` is the highest of
    those numbers, and `adds` says whether there are other masks.
    """

    factors: tuple[Term, ...]
    scale: float = 1.0
    masks: tuple[Term, ...] = ()
    replaced: float = -math.inf
    adds: bool = False

    @property
    def is_sum(self) -> bool:
        """Whether the softmax is that of the product plus the masks, once `_mask` has lowered them."""
        return self.replaced <= (_SWAMPING if self.adds else _BELOW_ANY_SCORE)


def recognised(term: Term) -> Term | None:
    if term.op != "matmul":
        return None
    weights, v = term.operands
    softmax, leading = _softmax(weights), weights.shape[:-2]
    if not softmax or not term.is_float or leading != term.shape[:-2]:
        return None
    if not (found := _scores(softmax.operands[0], _DEEPEST)) or not found.is_sum:
        return None
    batch, heads = math.prod(leading[:-1]), (1, *leading)[-1]
    found = _regrouped(found, softmax.shape[:-2], (batch, heads))
    v = reshape(broadcast(v, (*leading, *v.shape[-2:])), (batch, heads, *v.shape[-2:]))
    q, k, v = (arrays.by_token(each) for each in (*found.factors, v))
    # A bias of the keys adds one number to all of a query's scores. The softmax ignores it, so training lets
    # it grow, and beside it FP16 would lose the scores.
    q, k, v = _projected_together([q, _unbiased(k)[0], v])
    mask = _mask(found)
    causal = mask is not None and _is_causal(mask, q.shape[1], k.shape[1])
    masks = {"mask" if _suits_fp16(mask) else "addend": mask} if mask and not causal else {}
    settings = {"heads": heads, "scale": found.scale, "causal": causal, "masks": list(masks)}
    mixed = q.apply("attention", k, v, *masks.values(), **settings)
    return reshape(arrays.by_head(mixed, heads), term.shape)


def _mask(scores: _Scores) -> Term | None:
    """The sum of the masks. Those that integer inputs decide are the host's work."""
    masks = [each for each in scores.masks if not each.is_all(0)]
    if not masks:
        return None
    mask = functools.reduce(Term.__add__, masks)
    if scores.replaced > _SWAMPING:  # It has only zeros and such numbers, so lower ones hide the same keys.
        mask = mask * (2 * _SWAMPING / scores.replaced)
    if mask.place == "either" and all(each.op != "tensor" for each in upstream([mask])):
        return mask.apply("cast", on_host=True)
    return mask


def _is_causal(mask: Term, queries: int, keys: int) -> bool:
    if mask.place != "constant" or mask.shape[-2:] != (queries, keys):
        return False
    return bool(np.where(np.tri(queries, keys), mask.known() == 0, mask.known() <= _BELOW_ANY_SCORE).all())


def _suits_fp16(mask: Term) -> bool:
    """Whether it only moves and chooses among weights, small numbers and minus infinity."""
    for term in upstream([mask], lambda each: each.is_float):
        if term.place == "constant":
            if (np.abs(term.known()[term.known() != -np.inf]) > _LARGEST_BIAS).any():
                return False
        elif term.op not in (*MOVES, "select", "tensor"):
            return False
    return True


def _softmax(term: Term) -> Term | None:
    """The softmax behind `term`. Like a guard against NaN, attention gives zeros if no key is seen."""
    if term.op == "reshape" and term.shape[-2:] == term.operands[0].shape[-2:]:
        term = term.operands[0]
    if term.op == "select" and term.operands[1].number() == 0:
        condition, _, x = term.operands
        term = x if condition is ~x.apply("equal", x) and x.shape == term.shape else term
    return term if term.op == "softmax" and term.attributes["axis"] == term.rank - 1 else None


def _scores(term: Term, depth: int) -> _Scores | None:
    if term.op == "matmul":
        (q, first), (k, second) = map(_unscaled, term.operands)
        q, k = (broadcast(x, (*term.shape[:-2], *x.shape[-2:])) for x in (q, arrays.move_axis(k, -1, -2)))
        return _Scores((q, k), first * second)
    for x in term.operands if depth and term.place in ("device", "either") else ():
        is_regrouped = term.op == "reshape" and term.shape[-2:] == x.shape[-2:]
        if is_regrouped and (found := _scores(x, depth - 1)):
            return _regrouped(found, x.shape[:-2], term.shape[:-2])
        if x.shape != term.shape or term.operands.count(x) > 1 or term.op not in _ADJUSTMENTS:
            continue
        if (found := _scores(x, depth - 1)) and (adjusted := _adjusted(found, term, x)):
            return adjusted
    return None


def _adjusted(scores: _Scores, term: Term, x: Term) -> _Scores | None:
    """`term` as scores, given that its operand `x` is `scores`."""
    first, *others = term.operands
    other, masks = others[-1] if x is first else first, scores.masks
    if factor := _factor(term, x):
        scaled = tuple(each * factor for each in masks)
        return evolve(scores, scale=scores.scale * factor, masks=scaled, replaced=scores.replaced * factor)
    if term.op == "add" or (term.op == "subtract" and x is first):
        return evolve(scores, masks=(*masks, other if term.op == "add" else other * -1), adds=True)
    if term.op == "maximum" and (other.number() or 0) <= _SWAMPING:
        return (
            evolve(scores, masks=(functools.reduce(Term.__add__, masks).apply("maximum", other),))
            if masks
            else scores
        )
    if term.op == "select" and x is not first:
        hides, hidden = (~first, others[1]) if x is others[0] else (first, others[0])
        if hidden.place == "constant" and (highest := float(hidden.known().max())) < 0:
            kept = [select(hides, each.like(0), each) for each in masks]
            return evolve(
                scores, masks=(*kept, select(hides, hidden, 0)), replaced=max(scores.replaced, highest)
            )
    return None


def _factor(term: Term, x: Term) -> float | None:
    """The positive number that `term` multiplies `x` by."""
    if term.op == "multiply" or (term.op == "divide" and x is term.operands[0]):
        number = term.operands[x is term.operands[0]].number() or 0
        return (number if term.op == "multiply" else 1 / number) if 0 < number < math.inf else None
    return None


def _unscaled(term: Term) -> tuple[Term, float]:
    """Takes out a positive factor, from behind any reshapes and transposes."""
    moves, x = [], term
    while x.op in ("reshape", "transpose"):
        moves.append(x)
        x = x.operands[0]
    for inner in x.operands:
        if inner.shape == x.shape and (factor := _factor(x, inner)):
            for move in reversed(moves):
                axes = move.attributes.get("axes", ())
                inner = reshape(inner, move.shape) if move.op == "reshape" else transpose(inner, axes)
            return inner, factor
    return term, 1


def _regrouped(scores: _Scores, before: Shape, after: Shape) -> _Scores:
    """With other leading axes."""

    def moved(x: Term) -> Term:
        return reshape(broadcast(x, (*before, *x.shape[-2:])), (*after, *x.shape[-2:]))

    def mask(x: Term) -> Term:
        is_shared = math.prod(x.shape[:-2]) == 1
        return x if before == after else reshape(x, x.shape[-2:]) if is_shared else moved(x)

    return evolve(scores, factors=tuple(map(moved, scores.factors)), masks=tuple(map(mask, scores.masks)))


def _unbiased(term: Term) -> tuple[Term, Term | None]:
    """What it adds a vector of weights to, and that vector. Or else itself."""
    for x, vector in (term.operands, term.operands[::-1]) if term.op == "add" else ():
        if vector.is_static and vector.shape == term.shape[-1:] and x.shape == term.shape:
            return x, vector
    return term, None


def _projected_together(qkv: list[Term]) -> list[Term]:
    """Three linear layers on one input become one."""
    products, vectors = zip(*map(_unbiased, qkv), strict=True)
    biases = [each or term.like(np.zeros(term.shape[-1])) for each, term in zip(vectors, qkv, strict=True)]
    if any(each.op != "matmul" or each.shape != term.shape for each, term in zip(products, qkv, strict=True)):
        return qkv
    (x, *others), weights = zip(*(each.operands for each in products), strict=True)
    if others != [x, x] or not all(each.is_static and each.rank == 2 for each in weights):
        return qkv
    joined = x.apply("matmul", concat(weights, 1)).standing_for(*products)
    joined = (joined + concat(biases, 0)).standing_for(*products) if any(vectors) else joined
    ends = np.cumsum([0, *(term.shape[-1] for term in qkv)]).tolist()
    return [arrays.sliced(joined, -1, range(*ends[index : index + 2])) for index in range(3)]
