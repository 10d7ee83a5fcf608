"""Finds equal consecutive layers, so that they are compiled once, as a Repeat."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.graph.nodes import MAX_ITERATIONS
from ipubuild.ipu.models.onnx.terms import Term, upstream

PRODUCTS = ("matmul", "conv", "attention")
_LONGEST_LAYER = 1024  # Operators.


@frozen
class Loop:
    """`carried` has each variable's first value, and the place in a layer of the term that replaces it."""

    layers: list[list[Term]]
    carried: list[tuple[Term, int]]


def loops(terms: Sequence[Term], outputs: Sequence[Term]) -> list[Loop]:
    """`terms` is all the device's work and its operands, in order. Loops that save more come first."""
    # A mask or a learned bias that all layers share is made in the midst of the first, and is no part of it.
    reads = Counter(each for term in terms if term.place == "device" for each in term.operands)
    shared = {*upstream(each for each in reads if each.place == "either" and reads[each] > 1)}
    work = [term for term in terms if not (term.is_static or term.op == "input" or term in shared)]
    kinds = _kinds(terms)
    finder, found = _Finder(work, outputs), []
    free = np.ones(len(work), bool)
    runs = _runs(np.array([kinds[term] for term in work]))
    for span, period in sorted(runs, key=lambda run: (run[1] - len(run[0]), run[1])):
        if any(term.op in PRODUCTS for term in work[span.start : span.start + period]):
            for starts, count in _choices(span, period, free):
                if loop := finder.best(starts, period, count):
                    found.append(loop)
                    free[finder.places[loop.layers[0][0]] : finder.places[loop.layers[-1][-1]] + 1] = False
                    break
    return found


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
    def __init__(self, work: list[Term], outputs: Sequence[Term]) -> None:
        self._work, self.places = work, {term: place for place, term in enumerate(work)}
        self._last_read = {operand: place for place, term in enumerate(work) for operand in term.operands}
        self._last_read |= dict.fromkeys(outputs, len(work))

    def best(self, starts: Sequence[int], period: int, count: int) -> Loop | None:
        """Layers are cut where the fewest values cross. Of such cuts the last leaves the stem out."""
        found = [loop for start in reversed(starts) if (loop := self._loop(start, period, count))]
        return min(found, key=lambda loop: sum(first.size for first, _ in loop.carried), default=None)

    def _loop(self, start: int, period: int, count: int) -> Loop | None:
        stop = start + count * period
        layers = [self._work[at : at + period] for at in range(start, stop, period)]
        carried = []
        for terms in zip(*layers, strict=True):
            for operands in zip(*(term.operands for term in terms), strict=True):
                places = [self.places.get(each, -1) - start for each in operands]
                if operands[0].is_static or (len({*operands}) == 1 and places[0] < 0):
                    continue
                is_carried = places[0] < 0
                inner = places[is_carried:]  # They must be the same term of each layer, from the first.
                expected = range(inner[0], stop - start, period)[: len(inner)]
                if not 0 <= inner[0] < period or inner != list(expected):
                    return None
                if is_carried and (operands[0], inner[0]) not in carried:
                    carried.append((operands[0], inner[0]))
        kept = {layers[-1][yielded] for _, yielded in carried}
        is_closed = all(self._last_read[term] < stop or term in kept for term in self._work[start:stop])
        return Loop(layers, carried) if carried and is_closed else None
