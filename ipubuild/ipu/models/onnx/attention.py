"""Recognises attention by its dataflow: softmax(q k^T x scale + masks) v."""

import math

import numpy as np
from attrs import evolve, frozen

from ipubuild.ipu.models.onnx import arrays
from ipubuild.ipu.models.onnx.arrays import broadcast, cast, concat, reshape, select, transpose, with_rank
from ipubuild.ipu.models.onnx.masks import SWAMPING, is_causal, levelled, total
from ipubuild.ipu.models.onnx.terms import Term
from ipubuild.ipu.package.steps import Shape

_ADJUSTMENTS = ("add", "subtract", "multiply", "divide", "maximum", "select")
_DEEPEST = 12  # How many operators may lie between a product and its softmax.


@frozen
class _Scores:
    """`factors` are q and k, with the leading axes of the scores, or else the scores without their masks."""

    factors: tuple[Term, ...]
    scale: float = 1.0
    masks: tuple[Term, ...] = ()


def recognised(term: Term) -> Term | None:
    if term.op != "matmul":
        return None
    weights, v = term.operands
    softmax, leading = _softmax(weights), weights.shape[:-2]
    if not softmax or leading != term.shape[:-2]:
        return None
    if not (found := _scores(softmax.operands[0], _DEEPEST)):
        return None
    batch, heads = math.prod(leading[:-1]), (1, *leading)[-1]
    found = _regrouped(found, softmax.shape[:-2], (batch, heads))
    v = reshape(broadcast(v, (*leading, *v.shape[-2:])), (batch, heads, *v.shape[-2:]))
    q, k, v = _projected_together([arrays.by_token(each) for each in (*found.factors, v)])
    masks, spared = levelled(found.masks)
    if spared:  # A query of zeros gives scores of zero.
        spared = with_rank(cast(spared, q.type), 4)
        q *= arrays.by_token(spared if spared.shape[1] == 1 else broadcast(spared, found.factors[0].shape))
    causal = bool(masks) and is_causal(masks[-1], q.shape[1], k.shape[1])
    masks = [each for each in masks[: len(masks) - causal] if not each.is_all(0)]
    masks = [total(masks)] if masks else []
    settings = {"heads": heads, "scale": found.scale, "causal": causal, "masks": ["mask"] * len(masks)}
    mixed = q.apply("attention", k, v, *masks, **settings)
    return reshape(arrays.by_head(mixed, heads), term.shape)


def masked_softmax(term: Term) -> Term | None:
    """A softmax with its masks levelled, for whatever reads it other than an attention."""
    if term.op != "softmax":
        return None
    found = _unmasked(term.operands[0], _DEEPEST)
    addends = [found.factors[0] * found.scale, *found.masks]
    parts, _ = levelled(addends, term.attributes["axis"] - term.rank)
    if parts == addends:
        return None
    new = total(parts).apply("softmax", **term.attributes)
    new.replaces = term
    return new


def _softmax(term: Term) -> Term | None:
    """The softmax behind `term`. Like a guard against NaN, attention gives zeros if no key is seen."""
    if term.op == "reshape" and term.shape[-2:] == term.operands[0].shape[-2:]:
        term = term.operands[0]
    if term.op == "select" and term.operands[1].number() == 0:
        condition, _, x = term.operands
        term = x if condition is ~x.apply("equal", x) and x.shape == term.shape else term
    term = term.replaces or term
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


def _unmasked(term: Term, depth: int) -> _Scores:
    for x in term.operands if depth and term.op in _ADJUSTMENTS else ():
        if x.place == "device" and x.shape == term.shape and term.operands.count(x) == 1:  # noqa: SIM102
            if adjusted := _adjusted(_unmasked(x, depth - 1), term, x):
                return adjusted
    return _Scores((term,))


def _adjusted(scores: _Scores, term: Term, x: Term) -> _Scores | None:
    """`term` as scores, given that its operand `x` is `scores`."""
    first, *others = term.operands
    other, masks = others[-1] if x is first else first, scores.masks
    if factor := _factor(term, x):
        return evolve(scores, scale=scores.scale * factor, masks=tuple(each * factor for each in masks))
    if term.op == "add" or (term.op == "subtract" and x is first):
        return evolve(scores, masks=(*masks, other if term.op == "add" else other * -1))
    if term.op == "maximum" and (other.number() or 0) <= SWAMPING:
        return evolve(scores, masks=(total(masks).apply("maximum", other),)) if masks else scores
    if term.op == "select" and x is not first:  # To replace a score by a swamping number is to add that.
        hides, hidden = (~first, others[1]) if x is others[0] else (first, others[0])
        if hidden.place == "constant" and hidden.known().max() <= SWAMPING:
            kept = [select(hides, each.like(0), each) for each in masks]
            return evolve(scores, masks=(*kept, select(hides, hidden, 0)))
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

    return _Scores(tuple(map(moved, scores.factors)), scores.scale, tuple(map(mask, scores.masks)))


def _projected_together(qkv: list[Term]) -> list[Term]:
    """Three linear layers on one input become one."""
    products, biases = [], []
    for term in qkv:
        addends = term.operands if term.op == "add" else ()
        vectors = [x for x in addends if x.is_static and x.shape == term.shape[-1:]]
        products.append(next(x for x in term.operands if x not in vectors) if len(vectors) == 1 else term)
        biases.append(vectors[0] if len(vectors) == 1 else term.like(np.zeros(term.shape[-1])))
    if any(each.op != "matmul" or each.shape != term.shape for each, term in zip(products, qkv, strict=True)):
        return qkv
    (x, *others), weights = zip(*(each.operands for each in products), strict=True)
    if others != [x, x] or not all(each.is_static and each.rank == 2 for each in weights):
        return qkv
    joined = x.apply("matmul", concat(weights, 1)).standing_for(*products)
    joined = joined if products == qkv else (joined + concat(biases, 0)).standing_for(*products)
    ends = np.cumsum([0, *(term.shape[-1] for term in qkv)]).tolist()
    return [arrays.sliced(joined, -1, range(*ends[index : index + 2])) for index in range(3)]
