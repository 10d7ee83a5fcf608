"""The steps that the host can take: work on integers, booleans and masks, and ranking results."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import frozen
from blake3 import blake3
from numpy.typing import NDArray

from ipubuild.core.errors import prefixed

Array = NDArray[Any]
Shape = tuple[int, ...]

MAX_ELEMENTS = 1 << 28  # In all the steps of one run.
TYPES = ("bool", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))


@frozen
class Step:
    """Makes the array `name` from inputs and earlier steps. A `constant` has little-endian `data`."""

    name: str
    op: str
    operands: tuple[str, ...]
    shape: Shape
    type: str
    axes: tuple[int, ...] = ()
    data: bytes = b""

    def __str__(self) -> str:
        details = [*self.operands, *[f"axes={list(self.axes)}"] * bool(self.axes)]
        if self.op == "constant":
            values = np.frombuffer(self.data, self.type)
            details = [_number(values[0]) if len(values) == 1 else f"#{blake3(self.data).hexdigest(8)}"]
        return f"{self.name}: {self.type} {list(self.shape)} = {self.op}({', '.join(details)})"


@frozen
class Ending:
    """The steps that follow the device. They can read its results, integer inputs and the steps before it.

    `outputs` has the name of each output, and the result or step that it is. With none, they are the results.
    """

    steps: tuple[Step, ...] = ()
    outputs: tuple[tuple[str, str], ...] = ()

    def check(self, known: Mapping[str, Shape], results: Mapping[str, Shape]) -> None:
        check(self.steps, {**known, **results})
        made = {*results, *(step.name for step in self.steps)}
        with prefixed("the host's outputs", ValueError):
            _require(made >= {value for _, value in self.outputs}, "one is no result and no step")

    def shapes(self, results: Mapping[str, Shape]) -> dict[str, Shape]:
        shapes = {**results, **{step.name: step.shape or (1,) for step in self.steps}}
        return {name: shapes[value] for name, value in self.outputs} or dict(results)


def _number(value: Any) -> str:
    """Prints it alike under every numpy, since a search's checkpoint holds the text."""
    is_large = value.dtype == np.float32 and abs(value) >= 1e6
    return np.format_float_scientific(value, trim="-") if is_large else str(value)


def _divide(x: Array, y: Array) -> Any:
    """Integers round towards zero."""
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


ELEMENTWISE: dict[str, tuple[int, Callable[..., Any]]] = {
    "cast": (1, np.asarray),
    "select": (3, np.where),
    "divide": (2, _divide),
    **{
        each.__name__: (each.nin, each)
        for each in (
            *(np.add, np.subtract, np.multiply, np.power, np.remainder, np.maximum, np.minimum),
            *(np.equal, np.less, np.floor, np.sqrt, np.reciprocal, np.exp, np.log, np.sin, np.cos),
        )
    },
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": np.sum, "max": np.max, "product": np.prod}
_ALONG: dict[str, Callable[..., Any]] = {  # Both sorts leave equal values in the order of their indices.
    "cumsum": np.cumsum,
    "argmax": np.argmax,
    "argmin": np.argmin,
    "argsort": lambda x, axis: np.argsort(x, axis, "stable"),
    "argsort_down": lambda x, axis: np.argsort(-x if x.dtype.kind == "f" else ~x, axis, "stable"),
}
_ON_ONE_AXIS = ("concat", "gather", *_ALONG)
MOVES = ("reshape", "broadcast", "transpose", "concat", "gather")
OPS = frozenset([*ELEMENTWISE, *_REDUCTIONS, *_ON_ONE_AXIS, *MOVES, "matmul"])


def shape_of(op: str, operands: Sequence[Shape], axes: Sequence[int] = (), to: Shape = ()) -> Shape:
    """The shape that a step makes. `to` is the one that a reshape or a broadcast asks for."""
    x, *others = operands
    count = ELEMENTWISE[op][0] if op in ELEMENTWISE else 2 if op in ("gather", "matmul") else 1
    _require(op in OPS and (op == "concat" or len(operands) == count), f"{op} has the wrong operands")
    sound = len({*axes} & {*range(len(x))}) == len(axes) and (op not in _ON_ONE_AXIS or len(axes) == 1)
    _require(sound, f"{list(x)} does not have the axes {list(axes)}")

    def resized(shape: Shape, size: int) -> Shape:
        return tuple(size if axis in axes else each for axis, each in enumerate(shape))

    match op:
        case "reshape" | "broadcast":
            fits = math.prod(x) == math.prod(to) if op == "reshape" else np.broadcast_shapes(x, to) == to
            _require(fits and min(to, default=0) >= 0, f"{list(x)} does not {op} to {list(to)}")
            return to
        case "transpose":
            _require(len(axes) == len(x), f"{list(axes)} does not name each axis of {list(x)}")
            return tuple(x[axis] for axis in axes)
        case "concat":
            _require(all(resized(y, 0) == resized(x, 0) for y in others), "the parts differ on another axis")
            return resized(x, sum(each[axes[0]] for each in operands))
        case "gather":
            _require(len(others[0]) == 1, "the indices must be a vector")
            return resized(x, others[0][0])
        case "matmul":
            (y,) = others
            _require(min(len(x), len(y)) > 1 and x[-1] == y[-2], f"{list(x)} does not multiply {list(y)}")
            return (*np.broadcast_shapes(x[:-2], y[:-2]), x[-2], y[-1])
    return resized(x, 1) if op in (*_REDUCTIONS, "argmax", "argmin") else np.broadcast_shapes(*operands)


def compute(op: str, operands: Sequence[Array], axes: Sequence[int], shape: Shape, type: str) -> Array:
    """Floats are worked in float64, with no BLAS, and rounded once, so that all machines agree."""
    x, *others = operands = [each.astype(float) if each.dtype.kind == "f" else each for each in operands]
    result: Any
    with np.errstate(all="ignore"):
        if op in ELEMENTWISE:
            result = ELEMENTWISE[op][1](*operands)
        elif op in _REDUCTIONS:
            result = _REDUCTIONS[op](x, tuple(axes))
        elif op in _ALONG:
            result = _ALONG[op](x, axes[0])
        elif op == "concat":
            result = np.concatenate(operands, axes[0])
        elif op == "gather":
            result = x.take(others[0], axes[0])
        elif op == "matmul":
            result = np.einsum("...ik,...kj->...ij", *operands, optimize=False)
        else:
            result = np.broadcast_to(x, shape) if op == "broadcast" else x.transpose(axes or range(x.ndim))
        return np.asarray(result).astype(type).reshape(shape)


def run(steps: Sequence[Step], inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The inputs, with integers in 64 bits, and each step's result."""
    arrays = {name: np.asarray(each) for name, each in inputs.items()}
    return _taken(
        steps, {name: x if x.dtype.kind == "f" else x.astype(np.int64) for name, x in arrays.items()}
    )


def finish(ending: Ending, known: Mapping[str, Array], results: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs, from what `run` gave and from the device's results."""
    values = _taken(ending.steps, {**known, **results})
    return {name: np.atleast_1d(values[value]) for name, value in ending.outputs} or dict(results)


def _taken(steps: Sequence[Step], inputs: Mapping[str, Array]) -> dict[str, Array]:
    values = dict(inputs)
    for step in steps:
        if step.op == "constant":
            values[step.name] = np.frombuffer(step.data, step.type).reshape(step.shape)
            continue
        operands = [values[name] for name in step.operands]
        with prefixed(f"The host's step {step.name}", (IndexError, TypeError, ValueError)):
            values[step.name] = compute(step.op, operands, step.axes, step.shape, step.type)
    return values


def check(steps: Sequence[Step], inputs: Mapping[str, Shape]) -> None:
    """That each step makes the shape that it states, so that a run stays within the limit."""
    shapes, total = dict(inputs), 0
    for step in steps:
        with prefixed(f"the host's step {step.name}", ValueError):
            _require(step.type in TYPES and step.name not in shapes, "its name or its type is wrong")
            _require(min(step.shape, default=1) > 0 and shapes.keys() >= {*step.operands}, "it is malformed")
            total += (size := math.prod(step.shape))
            _require(total <= MAX_ELEMENTS, f"the host may work out at most {MAX_ELEMENTS:,} values in a run")
            if step.op == "constant":
                _require(len(step.data) == size * np.dtype(step.type).itemsize, "its data do not fill it")
            else:
                made = shape_of(step.op, [shapes[name] for name in step.operands], step.axes, step.shape)
                _require(made == step.shape, f"it makes {list(made)}, not {list(step.shape)}")
        shapes[step.name] = step.shape


def origins(steps: Sequence[Step], name: str) -> set[str]:
    """The inputs whose elements are those of `name`, moved or cast."""
    found = {name}
    for step in reversed(steps):
        if step.name in found:
            moved = step.operands[:1] if step.op == "gather" else step.operands
            found = found - {step.name} | ({*moved} if step.op in (*MOVES, "cast") else set())
    return found


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)
