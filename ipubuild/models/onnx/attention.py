"""Recognises attention by its dataflow: softmax(q k^T x scale + masks) v."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from attrs import evolve, frozen

from ipubuild.models.onnx import arrays
from ipubuild.models.onnx.arrays import broadcast, cast, concat, reshape, select, transpose, with_rank
from ipubuild.models.onnx.terms import Term
from ipubuild.package.steps import Shape

_SWAMPING = -(2.0**29)  # Added to a score in FP32, anything lower leaves nothing of it.
_DEEPEST = 12  # How many operators may lie between a product and its softmax.


@frozen
class _Scores:
    """`q` and `k` have the leading axes of the scores."""

    q: Term
    k: Term
    scale: float = 1.0
    masks: tuple[Term, ...] = ()


def recognised(term: Term) -> Term | None:
    if term.op != "matmul":
        return None
    weights, v = term.operands
    softmax, leading = _softmax(weights), weights.shape[:-2]
    if not softmax or leading != term.shape[:-2] or not (found := _scores(softmax.operands[0], _DEEPEST)):
        return None
    batch, heads = math.prod(leading[:-1]), (1, *leading)[-1]
    found = _regrouped(found, softmax.shape[:-2], (batch, heads))
    v = reshape(broadcast(v, (*leading, *v.shape[-2:])), (batch, heads, *v.shape[-2:]))
    q, k, v = _projected_together([_by_token(each) for each in (found.q, found.k, v)])
    addends = [each for mask in found.masks for each in _addends(with_rank(mask, 4))]
    masks, causal = [each for each in addends if each.place not in ("constant", "host")], False
    if known := [each for each in addends if each not in masks]:
        mask, live = _levelled(_sum(known))
        if not (live.is_static and live.known().all()):
            live = broadcast(live, (*live.shape[:3], 1) if live.shape[1] == 1 else found.q.shape)
            q = q * _by_token(live)
        causal = _is_causal(mask, q.shape[1], k.shape[1])
        masks += [] if causal or (mask.is_static and not mask.known().any()) else [mask]
    masks = [_sum(masks)] if masks else []
    settings = {"heads": heads, "scale": found.scale, "causal": causal, "masks": ["mask"] * len(masks)}
    mixed = q.apply("attention", k, v, *masks, **settings)
    by_head = transpose(reshape(mixed, (*q.shape[:2], heads, term.shape[-1])), (0, 2, 1, 3))
    return reshape(by_head, term.shape)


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
        return _Scores(q, k, first * second)
    for x in term.operands if depth and term.place in ("device", "either") else ():
        others = [each for each in term.operands if each is not x]
        is_regrouped = term.op == "reshape" and term.shape[-2:] == x.shape[-2:]
        if is_regrouped and (found := _scores(x, depth - 1)):
            return _regrouped(found, x.shape[:-2], term.shape[:-2])
        if x.shape != term.shape or len(others) != len(term.operands) - 1:
            continue
        factor, mask = _factor(term, x), _mask(term, x)
        is_clamp = term.op == "maximum" and (others[0].number() or 0) <= _SWAMPING
        if (factor or mask or is_clamp) and (found := _scores(x, depth - 1)):
            if is_clamp:
                return (
                    evolve(found, masks=(_sum(found.masks).apply("maximum", *others),))
                    if found.masks
                    else found
                )
            masks = [*(each * (factor or 1) for each in found.masks), *([mask] if mask else [])]
            return evolve(found, scale=found.scale * (factor or 1), masks=tuple(masks))
    return None


def _factor(term: Term, x: Term) -> float | None:
    """The positive number that `term` multiplies `x` by."""
    if term.op == "multiply" or (term.op == "divide" and x is term.operands[0]):
        number = term.operands[x is term.operands[0]].number() or 0
        return (number if term.op == "multiply" else 1 / number) if 0 < number < math.inf else None
    return None


def _mask(term: Term, x: Term) -> Term | None:
    """What `term` adds to `x`. To replace a score by a swamping number is to add that."""
    if term.op == "add":
        return term.operands[x is term.operands[0]]
    if term.op == "subtract" and x is term.operands[0]:
        return term.operands[1] * -1
    if term.op == "select" and x is not term.operands[0]:
        condition, first, second = term.operands
        hidden = second if x is first else first
        if hidden.place == "constant" and hidden.known().max() <= _SWAMPING:
            return select(~condition if x is first else condition, hidden, 0)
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
                is_reshape = move.op == "reshape"
                inner = (
                    reshape(inner, move.shape) if is_reshape else transpose(inner, move.attributes["axes"])
                )
            return inner, factor
    return term, 1


def _regrouped(scores: _Scores, before: Shape, after: Shape) -> _Scores:
    """With other leading axes."""

    def moved(x: Term) -> Term:
        return reshape(broadcast(x, (*before, *x.shape[-2:])), (*after, *x.shape[-2:]))

    def mask(x: Term) -> Term:
        is_shared = math.prod(x.shape[:-2]) == 1
        return x if before == after else reshape(x, x.shape[-2:]) if is_shared else moved(x)

    return _Scores(moved(scores.q), moved(scores.k), scores.scale, tuple(map(mask, scores.masks)))


def _by_token(x: Term) -> Term:
    batch, heads, tokens, width = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * width))


def _projected_together(qkv: list[Term]) -> list[Term]:
    """Three linear layers on one input become one."""
    products, biases = [], []
    for term in qkv:
        vectors = [
            x for x in term.operands if term.op == "add" and x.is_static and x.shape == term.shape[-1:]
        ]
        products.append(next(x for x in term.operands if x not in vectors) if len(vectors) == 1 else term)
        biases.append(vectors[0] if len(vectors) == 1 else term.like(np.zeros(term.shape[-1])))
    if any(each.op != "matmul" or each.shape != term.shape for each, term in zip(products, qkv, strict=True)):
        return qkv
    (x, *others), weights = zip(*(each.operands for each in products), strict=True)
    if others != [x, x] or not all(each.is_static and each.rank == 2 for each in weights):
        return qkv
    joined = x.apply("matmul", concat(weights, 1))
    joined = joined if products == qkv else joined + concat(biases, 0)
    ends = np.cumsum([0, *(term.shape[-1] for term in qkv)]).tolist()
    return [arrays.sliced(joined, -1, range(*ends[index : index + 2])) for index in range(3)]


def _addends(mask: Term) -> list[Term]:
    """Parts a learned bias from the mask that it was added to."""
    return (
        [with_rank(each, 4) for each in mask.operands]
        if mask.op == "add" and mask.place == "either"
        else [mask]
    )


def _sum(terms: Sequence[Term]) -> Term:
    return functools.reduce(Term.__add__, terms)


def _levelled(mask: Term) -> tuple[Term, Term]:
    """The same softmax with each row's highest entry at zero, and 0 for a query whose scores are swamped.

    Where a finite mask hides every key, FP32 loses the scores and weighs those keys equally. So does a query
    of zeros, under this mask.
    """
    highest = arrays.reduce("max", mask, [-1])
    shift = select(mask.like(-np.inf).apply("less", highest), highest, 0)
    return mask - shift, cast(mask.like(_SWAMPING).apply("less", shift), mask.type)


def _is_causal(mask: Term, queries: int, keys: int) -> bool:
    if not mask.is_static or mask.shape[-2:] != (queries, keys):
        return False
    return bool(np.where(np.tri(queries, keys), mask.known() == 0, mask.known() <= _SWAMPING).all())
