"""The values of a model that is being imported, and where each is worked out.

The same work on the same operands gives the same Term, and what depends only on constants is folded at once.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from attrs import define, field

from ipubuild.ipu.compiler import folding, ops
from ipubuild.ipu.models.onnx.stored import digest
from ipubuild.ipu.package import steps
from ipubuild.ipu.package.modules import Module
from ipubuild.ipu.package.steps import Array, Shape

MAX_FOLDED = 1 << 27  # Values worked out from shapes, constants and weights, in all.
MAX_ELEMENTS = 1 << 29  # In one value. This is more than the chip holds.
MAX_AXES = 16
_HOST_ONLY = ("remainder", "product", "cumsum")
_RANKINGS = ("argmax", "argmin", "argsort", "argsort_down")
_NO_ARITHMETIC = (*steps.MOVES, "cast", "select")
_PRODUCTS_PER_VALUE = 64  # A folded matrix product is charged for its work too.

Place = Literal["constant", "weight", "host", "either", "device", "ending"]
"""A `constant` is known now, and a `weight` when it is packed. The `host` works out integers, booleans and
masks from integer inputs. Float arithmetic on those is `either`: the device's, unless the host needs it.
Integers that are made of the device's values belong to the `ending`, which the host works out last.
"""


@define(eq=False)
class Term:
    """`op` is a host's step, a device's operator, or one of `input`, `tensor` and `constant`."""

    terms: "Terms" = field(repr=False)
    index: int
    name: str
    op: str
    operands: tuple["Term", ...] = field(repr=False)
    attributes: dict[str, Any]
    shape: Shape
    type: str
    place: Place
    array: Array | None = None
    module: Module = ()
    stands_for: tuple["Term", ...] = field(default=(), repr=False)
    """The terms of earlier nodes whose work it does. Its own name and module are those of a later node."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.type

    @property
    def is_static(self) -> bool:
        return self.place in ("constant", "weight")

    @property
    def origins(self) -> tuple["Term", ...]:
        return self.stands_for or (self,)

    def known(self) -> Array:
        """Its value, which is then part of the graph even if it comes from weights."""
        if not self.is_static:
            raise ValueError(f"{self.name} depends on an input's values, and must be known when compiling")
        for term in upstream([self], lambda each: each.array is None):
            term.array = self.terms.evaluated(term)
        assert self.array is not None
        return self.array

    def number(self) -> float | None:
        """Its value, if it is a single constant."""
        return float(self.known().item()) if self.place == "constant" and self.size == 1 else None

    def is_all(self, value: float) -> bool:
        return self.place == "constant" and bool((self.known() == value).all())

    def apply(self, op: str, *others: Any, **attributes: Any) -> "Term":
        """A number or an array among `others` becomes a constant of this term's type."""
        return self.terms.apply(op, [self, *map(self.like, others)], attributes)

    def standing_for(self, *others: "Term") -> "Term":
        self.stands_for = tuple(origin for each in others for origin in each.origins)
        return self

    def like(self, value: Any) -> "Term":
        return value if isinstance(value, Term) else self.terms.constant(np.asarray(value).astype(self.type))

    def __add__(self, other: Any) -> "Term":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Term":
        return self.apply("subtract", other)

    def __mul__(self, other: Any) -> "Term":
        factor = self.like(other)
        return self if factor.number() == 1 and not factor.rank else self.apply("multiply", factor)

    def __truediv__(self, other: Any) -> "Term":
        return self.apply("divide", other)

    def __invert__(self) -> "Term":
        return self.apply("equal", 0)


class Terms:
    """`load` gives a tensor of the file. New terms are named after `name`, and belong to `module`."""

    def __init__(self, load: Callable[[str], Array]) -> None:
        self.name, self._load, self._folded = "", load, 0
        self.module: Module = ()
        self._made: dict[object, Term] = {}

    def leaf(self, op: Literal["input", "tensor"], name: str, shape: Shape, type: str) -> Term:
        _check_size(shape, MAX_ELEMENTS if op == "input" else math.inf)
        place: Place = "weight" if op == "tensor" else "device" if "float" in type else "host"
        return self._add((op, name), name, op, (), {}, shape, type, place)

    def constant(self, values: Any, name: str | None = None) -> Term:
        array = np.asarray(values)
        shape, type = array.shape, array.dtype.name
        return self._add(digest(array), name or self.name, "constant", (), {}, shape, type, "constant", array)

    def arange(self, start: int, stop: int, step: int = 1) -> Term:
        self.charge(len(range(start, stop, step)))
        return self.constant(np.arange(start, stop, step, dtype=np.int64))

    def apply(self, op: str, operands: Sequence[Term], attributes: dict[str, Any]) -> Term:
        key = (op, tuple(each.index for each in operands), repr(sorted(attributes.items())))
        if key in self._made:
            return self._made[key]
        shapes = [each.shape for each in operands]
        if op in steps.OPS:
            shape = steps.shape_of(op, shapes, attributes.get("axes", ()), attributes.get("to", ()))
        else:
            shape = ops.operator(op, attributes).shape(*shapes)
        _check_size(shape, MAX_ELEMENTS)
        type = attributes.get("type") or _type(op, operands)
        place = _place(op, operands, type, attributes.get("on_host", False)) if all(shape) else "constant"
        term = Term(self, len(self._made), self.name, op, tuple(operands), attributes, shape, type, place)
        term.module = self.module
        if place == "constant":
            term = self.constant(self.evaluated(term) if all(shape) else np.zeros(shape, type))
        elif place == "weight":
            self.charge(max(0, _work(term) - sum(each.size for each in operands)))
        self._made[key] = term
        return term

    def evaluated(self, term: Term) -> Array:
        self.charge(_work(term))
        if term.op == "tensor":
            return self._load(term.name).astype(term.type)
        arrays = [each.known() for each in term.operands]
        if term.op in steps.OPS:
            return steps.compute(term.op, arrays, term.attributes.get("axes", ()), term.shape, term.type)
        operator = ops.operator(term.op, term.attributes)
        with np.errstate(all="ignore"):
            return operator.result([x.astype(float) for x in arrays], folding.multiply).astype(term.type)

    def charge(self, values: int) -> None:
        self._folded += values
        if self._folded > MAX_FOLDED:
            raise ValueError(f"folding constants would pass the limit of {MAX_FOLDED:,} values in all")

    def _add(self, key: object, *fields: Any) -> Term:
        return self._made.setdefault(key, Term(self, len(self._made), *fields))


def upstream(ends: Iterable[Term], follows: Callable[[Term], bool] = lambda term: True) -> list[Term]:
    """The ends and all that they are made from, in order, as far as `follows` allows."""
    found: set[Term] = set()
    waiting = list(ends)
    while waiting:
        if (term := waiting.pop()) not in found and follows(term):
            found.add(term)
            waiting += term.operands
    return sorted(found, key=lambda term: term.index)


def _place(op: str, operands: Sequence[Term], type: str, on_host: bool) -> Place:
    places, is_float = {each.place for each in operands}, "float" in type
    needs_host = op in _HOST_ONLY or not is_float
    if places <= {"constant", "weight"}:
        return "weight" if "weight" in places and not needs_host else "constant"
    if "ending" in places or ("device" in places and "int" in type):
        if op not in steps.OPS or (is_float and op not in _NO_ARITHMETIC):
            raise ValueError(
                "it computes with integers made from values on the device, or with what those pick. "
                "The host makes them after the device has finished, so they can only lead to outputs"
            )
        return "ending"
    if "device" in places or op not in steps.OPS:
        if op in _HOST_ONLY:
            raise ValueError("it is supported for constants and integer inputs, not for values on the device")
        return "device"
    # Sines and cosines of integers encode positions, which are the host's work.
    if needs_host or on_host or op in ("sin", "cos"):
        return "host"
    return "host" if places <= {"constant", "host"} and op in _NO_ARITHMETIC else "either"


def _type(op: str, operands: Sequence[Term]) -> str:
    return (
        "bool" if op in ("equal", "less") else "int64" if op in _RANKINGS else operands[op == "select"].type
    )


def _work(term: Term) -> int:
    inner = 1
    if term.op == "matmul":
        inner = term.operands[0].shape[-1]
    elif term.op == "conv":
        inner = term.operands[1].size // term.shape[1]
    return term.size * max(1, inner // _PRODUCTS_PER_VALUE)


def _check_size(shape: Shape, most: float) -> None:
    if len(shape) > MAX_AXES or math.prod(filter(None, shape)) > most:
        raise ValueError(f"{list(shape)} is past the limit of {MAX_AXES} axes or {MAX_ELEMENTS:,} values")
