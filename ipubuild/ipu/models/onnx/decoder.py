"""Makes one step of a decoder into a graph that keeps its cache on the chip.

The file is read as if its cache were always full, and padded on the left. The newest token then has the last
slot, so that sliding windows and biases by distance are right as the file has them.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.onnx.arrays import cast, reshape, select
from ipubuild.ipu.models.onnx.caches import AGAIN, BRANCH, MASK, caches, present
from ipubuild.ipu.models.onnx.file import File, type_of
from ipubuild.ipu.models.onnx.stored import digest
from ipubuild.ipu.models.onnx.terms import Term, Terms, upstream
from ipubuild.ipu.package.decoding import POSITION, TOKEN
from ipubuild.ipu.package.steps import Shape

_NO_POSITIONS = f"it takes its positions from the length of its cache; export it with the input {POSITION}"
_TRIED_POSITIONS = 8


class Decoder:
    """`inputs` are the graph's, and `named` has a term for each of the file's."""

    def __init__(self, file: File, terms: Terms, context: int) -> None:
        types = {each.name: type_of(each.type.tensor_type.elem_type) for each in file.inputs()}
        self._terms, self._context, self.takes_positions = terms, context, POSITION in types
        token = terms.leaf("input", TOKEN, (1, 1), types[TOKEN])
        self._position = terms.leaf("input", POSITION, (1, 1), types.get(POSITION, "int64"))
        self.inputs = [token, self._position]
        self._pasts = {
            terms.leaf("input", name, shape, types[name]): present(name)
            for name, shape in caches(file, context - 1).items()
        }
        terms.name = "padding"
        self._slots, self._now = terms.arange(1, context + 1), cast(reshape(self._position, [1]), "int64")
        padding = self._now.like(context - 1) - self._now
        terms.name = MASK
        self._filled = padding.apply("less", self._slots)
        self._on_device = padding.apply("less", reshape(self._slots, (1, context)))
        self._on_device.place = "either"
        self._slot = self._now + padding  # The newest token's. It is no constant, so that its uses show.
        self.named = {each.name: each for each in (*self.inputs, *self._pasts)}
        self.named |= {MASK: cast(reshape(self._filled, (1, context)), types[MASK])}
        self.named |= {BRANCH: terms.constant([True])} if BRANCH in types else {}
        self.presents = [*self._pasts.values()]
        self._windows: dict[str, Term] = {}

    def operands(self, op_type: str, given: Sequence[Term | None]) -> list[Term | None]:
        """A node's inputs. Where a file with no positions encodes a token's slot, it gets the position."""
        is_lookup = op_type == "Gather" and bool(given[0] and given[0].is_static and given[0].is_float)
        if self.takes_positions or not (is_lookup or op_type in ("Sin", "Cos")):
            return [*given]
        return [each and _replaced(each, {self._slot: self._now}) for each in given]

    def result(self, op_type: str, term: Term) -> Term:
        """A node's output. What joins a cache and a new token is a window."""
        if op_type == "Range" and not self.takes_positions and term.number() == self._context - 1:
            return cast(self._slot, term.type)
        joins = term.op == "concat" and len(term.operands) == 2
        if joins and (name := self._pasts.get(_moved(term.operands[0]))):
            newest, (axis,) = term.operands[1], term.attributes["axes"]
            term = self._windows[name] = newest.apply("window", axis=axis, size=term.shape[axis])
        return term

    def finish(self, logits: Term, presents: Mapping[str, Term]) -> None:
        """Refuses a file that this reading would get wrong, and has the device make its masks."""
        every = upstream([logits])
        read = {*every}
        for past, name in self._pasts.items():
            if past in read or _moved(presents[name]) is not self._windows.get(name):
                raise BuildError(
                    f"{name} is not {past.name} and then the new token, as attention reads it; {AGAIN}"
                )
        if self._filled not in read:
            raise BuildError(f"its logits do not depend on {MASK}, so empty slots cannot be hidden; {AGAIN}")
        if self._slot in upstream([logits], lambda term: term.op not in ("less", "equal")):
            raise BuildError(_NO_POSITIONS)
        if logits.size != logits.shape[-1] or not logits.is_float:
            raise BuildError(f"its logits are {logits.type} {list(logits.shape)} for one token; {AGAIN}")
        for term in every:
            self._check_table(term)
        on_device = upstream([logits], lambda term: term.place != "host")
        written = dict.fromkeys(each for term in on_device for each in term.operands if each.place == "host")
        moved = {each: self._off_the_link(each) for each in written}
        for term in on_device:
            term.operands = tuple(moved.get(each, each) for each in term.operands)

    def _check_table(self, term: Term) -> None:
        if term.op in ("embedding", "gather") and term.operands[1].place == "host":
            table, indices = term.operands
            last = _replaced(indices, {self._position: self._position.like([[self._context - 1]])})
            rows = table.shape[term.attributes.get("axes", [0])[0]]
            if last.is_static and (excess := int(last.known().max()) + 1 - rows) > 0:
                most = self._context - excess
                raise BuildError(
                    f"generate.context is {self._context:,}, and {table.name} has {most:,} positions"
                )

    def _off_the_link(self, mask: Term) -> Term:
        """A value of the host's. If it only tells filled slots from empty ones, the device makes it."""
        slots = self._slots.known()

        def padded(count: int) -> Term:
            known = {self._filled: count < slots, self._slot: np.array([self._context - 1])}
            return _replaced(mask, {term: self._terms.constant(value) for term, value in known.items()})

        full, empty = padded(0), padded(self._context - 1)
        if not full.is_static or mask.shape[-1:] != slots.shape:
            return mask
        for count in np.linspace(1, self._context - 1, _TRIED_POSITIONS, dtype=int):
            chosen = np.where(count < slots, full.known(), empty.known())
            if not np.array_equal(padded(count).known(), chosen):
                return mask
        self._terms.name, self._terms.module = MASK, ()
        made = select(self._on_device, full, empty)
        made.place = "either"  # Booleans would be the host's.
        return made


def require_same_positions(first: Term, second: Term) -> None:
    """They are the logits at two contexts. A float constant that differs encodes the cache's length."""
    one, other = map(_constants, (first, second))
    if any(one[shape] != other[shape] for shape in one.keys() & other.keys()):
        raise BuildError(_NO_POSITIONS)


def _constants(logits: Term) -> dict[Shape, set[str]]:
    found: dict[Shape, set[str]] = {}
    for term in upstream(each for each in upstream([logits]) if each.is_static and each.is_float):
        if term.op == "constant":
            found.setdefault(term.shape, set()).add(digest(term.known()))
    return found


def _moved(term: Term) -> Term:
    return term.operands[0] if term.op == "reshape" else term


def _replaced(end: Term, changes: Mapping[Term, Term]) -> Term:
    """The same work, with other terms in the places of some."""
    new = dict(changes)
    for term in upstream([end], lambda each: each not in changes and each.place in ("host", "either")):
        if not new.keys().isdisjoint(term.operands):
            operands = [new.get(each, each) for each in term.operands]
            new[term] = term.terms.apply(term.op, operands, term.attributes)
    return new.get(end, end)
