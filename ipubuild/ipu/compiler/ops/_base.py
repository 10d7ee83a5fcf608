"""What an operator provides."""

import inspect
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, ClassVar, Literal

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ipubuild.ipu.compiler.ops._lowering import Expression, Lowering, Measured, Operand, Shape

Array = NDArray[Any]
Multiply = Callable[[str, Array, Array], Array]  # It takes the product's suffix, such as "" or "/qk".
# What an operand is for. Seeded values suit it, an `index` must be an integer, and a `mask` may be infinite.
# An `addend` is read in FP32, even by an operator that takes only FP16 otherwise.
Purpose = Literal[
    "value", "gain", "matrix", "transposed matrix", "table", "index", "mask", "addend", "padding"
]
Numerics = Literal["fp16", "bounded", "steady", "growing", "sensitive"]
"""What graph/precision.py goes by. An `fp16` operator takes and gives nothing wider. The others also take
FP32, and their result is always within FP16's range (`bounded`), about as large as their operands (`steady`),
or of any size (`growing`). A `sensitive` one may also magnify the rounding of its operands.
"""


@frozen
class Operator:
    """Its fields are its attributes. Its three methods each take one argument for each operand."""

    multiplies: ClassVar[bool] = False  # Then `evaluate` also takes a Multiply, for its matrix products.
    folds: ClassVar[bool] = True  # Whether it is computed ahead when its operands are all weights.
    numerics: ClassVar[Numerics] = "fp16"

    def shape(self, *operands: Any, **_: Any) -> Shape:
        """The result's shape, from those of the operands. It raises ValueError if they do not suit."""
        raise NotImplementedError

    def evaluate(self, *operands: Any, **_: Any) -> Any:
        """What it means, in numpy, at the precision of its operands."""
        raise NotImplementedError

    def lower(self, work: Any, *operands: Any, **_: Any) -> Operand:
        """How the device computes it, in the terms of a Lowering."""
        raise NotImplementedError

    @classmethod
    def least_operands(cls) -> int:
        parameters = list(inspect.signature(cls.evaluate).parameters.values())[1:]
        return sum(
            each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty for each in parameters
        )

    @property
    def purposes(self) -> Sequence[Purpose]:
        """Those of its first operands."""
        return ()

    def scaled(self) -> Sequence[str]:
        """The suffixes of its products that may run in FP8, and so need a scale."""
        return ()

    def macs(self, *operands: Any, **_: Any) -> int:
        """Counts the multiply-accumulates of its matrix products, from the shapes of the operands."""
        return 0

    def only_moves(self) -> bool:
        """Whether it just rearranges its operands' elements, so that integers stay integers."""
        return False

    def result(self, operands: Sequence[Array], multiply: Multiply) -> Array:
        return np.asarray(self.evaluate(*operands, **({"multiply": multiply} if self.multiplies else {})))


@frozen
class Elementwise(Operator):
    """It needs only `evaluate` and `expression`. Its operands are broadcast as in numpy.

    The expression is C on `Floats`. It has the operands by their names in `evaluate`, and the attributes that
    are numbers. `priced_as` lists the measured kernels that together do as much work.
    """

    expression: ClassVar[str] = ""
    priced_as: ClassVar[tuple[Measured, ...]] = ("gelu",)
    numerics: ClassVar[Numerics] = "sensitive"

    @classmethod
    def operand_names(cls) -> list[str]:
        return list(inspect.signature(cls.evaluate).parameters)[1:]

    def shape(self, *operands: Shape) -> Shape:
        names = self.operand_names()
        require(len(operands) == len(names), f"its operands are {', '.join(names)}")
        return broadcast(*operands)

    def lower(self, work: Lowering, *operands: Operand) -> Operand:
        named = dict(zip(self.operand_names(), operands, strict=True))
        return work.elementwise(Expression(self.expression, self.priced_as), named)


@frozen
class Movement(Operator):
    numerics = "steady"

    def only_moves(self) -> bool:
        return True


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


def broadcast(*shapes: Shape) -> Shape:
    axes = [{*sizes} - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    require(all(len(sizes) <= 1 for sizes in axes), "they do not broadcast to one shape")
    return tuple(max(sizes, default=1) for sizes in reversed(axes))


def axis_of(shape: Shape, axis: int) -> int:
    require(-len(shape) <= axis < len(shape), f"{list(shape)} has no axis {axis}")
    return axis % len(shape)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    axis = axis_of(shape, axis)
    return (*shape[:axis], size, *shape[axis + 1 :])


def moved(x: Operand, axis: int, to: int) -> Operand:
    """As numpy's moveaxis."""
    order = list(range(len(x.shape)))
    order.insert(to % len(order), order.pop(axis))
    return x.transposed(*order)
