"""Finds equal consecutive layers, so that they are compiled once, as a Repeat."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from ipubuild.ipu.compiler.graph.nodes import MAX_ITERATIONS
from ipubuild.ipu.models.onnx.terms import Term, upstream

PRODUCTS = ("matmul", "conv", "attention")
_LONGEST_LAYER = 1024  # Operators.


@frozen
class Loop:
    """`carried` has each variable's first value, and the place in a layer of the term that replaces it.

    Each of `inputs` has a value for every layer, which the host writes.
    """

    layers: list[list[Term]]
    carried: list[tuple[Term, int]]
    inputs: list[tuple[Term, ...]]


def loops(terms: Sequence[Term]) -> tuple[list[Loop], str]:
    """The loops, of which those that save more come first, and what kept other layers out of one.

    `terms` is all the device's work and its operands, in order.
    """
    # A mask or a learned bias that all layers share is made in the midst of the first, and is no part of it.
    reads = Counter(each for term in terms if term.place == "device" for each in term.operands)
    shared = {*upstream(each for each in reads if each.place == "either" and reads[each] > 1)}
    work = [term for term in terms if not (term.is_static or term.op == "input" or term in shared)]
    kinds = _kinds(terms)
    finder, found = _Finder(work, kinds), []
    free = np.ones(len(work), bool)
    for span, period in _stacks(work, [kinds[term] for term in work]):
        for starts, count in _choices(span, period, free):
            if loop := finder.best(starts, period, count):
                found.append(loop)
                free[finder.places[loop.layers[0][0]] : finder.places[loop.layers[-1][-1]] + 1] = False
                break
    return found, _unrolled(work, finder, free)


def _unrolled(work: list[Term], finder: "_Finder", free: np.ndarray) -> str:
    """What kept apart the layers that have the same operators, if they are much of the work that is left."""
    for span, period in _stacks(work, np.unique([term.op for term in work], return_inverse=True)[1]):
        if 4 * len(span) < free.sum():
            continue
        # The fewest layers, and those in the middle, are the least likely to differ by being at an end.
        for starts, count in reversed([*_choices(span, period, free)]):
            if starts and isinstance(why := finder.loop(starts[len(starts) // 2], period, count), str):
                return f"{len(span) // period} layers are alike, but cannot be one Repeat: {why}."
    return ""


def _stacks(work: list[Term], kinds: ArrayLike) -> Iterator[tuple[range, int]]:
    """Each stretch of layers that have a product, and a layer's length. Those that save more come first."""
    for span, period in sorted(_runs(np.asarray(kinds)), key=lambda run: (run[1] - len(run[0]), run[1])):
        if any(term.op in PRODUCTS for term in work[span.start : span.start + period]):
            yield span, period


def _kinds(terms: Sequence[Term]) -> dict[Term, int]:
    """Terms of one kind do the same work. Their weights may differ, but not their constants."""
    numbers: dict[object, int] = {}
    kinds: dict[Term, int] = {}
    for term in terms:
        operands = tuple(kinds[each] if each.is_static else each.shape for each in term.operands)
        key = (term.op, repr(sorted(term.attributes.items())), term.shape, operands)
        kinds[term] = numbers.setdefault(term if term.op in ("constant", "embedding") else key, len(numbers))
    return kinds


def _runs(kinds: np.ndarray) -> Iterator[tuple[range, int]]:
    """Each stretch that repeats itself at least once, and its period."""
    for period in range(1, min(_LONGEST_LAYER, len(kinds) // 2) + 1):
        repeats = kinds[:-period] == kinds[period:]
        edges = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2)
        for start, stop in edges[edges[:, 1] - edges[:, 0] >= period].tolist():
            yield range(start, stop + period), period


def _choices(span: range, period: int, free: np.ndarray) -> Iterator[tuple[list[int], int]]:
    """Where a loop could start, and its count. A layer at either end may be wired differently."""
    most = min(len(span) // period, MAX_ITERATIONS)
    for count in range(most, max(1, most - 3), -1):
        size = count * period
        yield [start for start in span[: len(span) - size + 1] if free[start : start + size].all()], count


class _Finder:
    def __init__(self, work: list[Term], kinds: dict[Term, int]) -> None:
        self._work, self.places = work, {term: place for place, term in enumerate(work)}
        self._kinds = kinds
        self._last_read = {operand: place for place, term in enumerate(work) for operand in term.operands}

    def best(self, starts: Sequence[int], period: int, count: int) -> Loop | None:
        """Layers are cut where the fewest values cross. Of such cuts the last leaves the stem out."""
        tried = (self.loop(start, period, count) for start in reversed(starts))
        found = [each for each in tried if isinstance(each, Loop)]
        return min(found, key=lambda loop: sum(first.size for first, _ in loop.carried), default=None)

    def loop(self, start: int, period: int, count: int) -> Loop | str:
        """These layers as a loop, or the reason why they are none."""
        stop = start + count * period
        layers = [self._work[at : at + period] for at in range(start, stop, period)]
        carried, inputs = [], []
        for terms in zip(*layers, strict=True):
            if odd := next((each for each in terms if self._kinds[each] != self._kinds[terms[0]]), None):
                return f"{terms[0].name} and {odd.name} differ in {_difference(terms[0], odd)}"
            for operands in zip(*(term.operands for term in terms), strict=True):
                places = [self.places.get(each, -1) - start for each in operands]
                if operands[0].is_static or (len({*operands}) == 1 and places[0] < 0):
                    continue
                if all(each.is_float and (each.op == "input" or each.place == "host") for each in operands):
                    inputs.append(operands)
                    continue
                is_carried = places[0] < 0
                inner = places[is_carried:]  # They must be the same term of each layer, from the first.
                expected = range(inner[0], stop - start, period)[: len(inner)]
                if not 0 <= inner[0] < period or inner != list(expected):
                    return (
                        f"{terms[-1].name} reads {operands[-1].name}. A layer can read the values of "
                        "the layer before it, float inputs, and values that all the layers share"
                    )
                if is_carried:
                    carried.append((operands[0], inner[0]))
        kept = {layers[-1][yielded] for _, yielded in carried}
        for term in self._work[start:stop]:
            if (last := self._last_read.get(term, start)) >= stop and term not in kept:
                return f"{term.name} is also read by {self._work[last].name}, which comes after them"
        if not carried:
            return "none reads a result of the one before it"
        return Loop(layers, [*dict.fromkeys(carried)], [*dict.fromkeys(inputs)])


def _difference(first: Term, second: Term) -> str:
    for name, value in first.attributes.items():
        if (other := second.attributes.get(name)) != value:
            return f"{name}, which is {value} and {other}"
    for x, y in zip((first, *first.operands), (second, *second.operands), strict=False):
        if x.shape != y.shape:
            return f"a shape, which is {list(x.shape)} and {list(y.shape)}"
    return "a constant. Only weights may differ, and a single number or a mask is no weight"
