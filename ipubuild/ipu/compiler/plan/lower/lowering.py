"""What the planner does for an operator. See ops/_lowering.py for what its methods mean."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, TypeVar, cast, get_args

from attrs import evolve
from blake3 import blake3
from numpy.typing import ArrayLike

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.calls import COLUMN, ELEMENT, MATRIX, ROW, Kernel
from ipubuild.ipu.chip.formats import Precision
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph.ir import Shape
from ipubuild.ipu.compiler.graph.nodes import constant
from ipubuild.ipu.compiler.mid.ir import Value
from ipubuild.ipu.compiler.mid.layout import Layout, OwnerMap
from ipubuild.ipu.compiler.ops._base import broadcast, resized
from ipubuild.ipu.compiler.ops._lowering import Expression, Measured
from ipubuild.ipu.compiler.plan.lower import attention, fusion, lookups, products, stacks, statics
from ipubuild.ipu.compiler.plan.lower.arrays import Operand, Pending, Stored, moved_last
from ipubuild.ipu.compiler.plan.lower.calls import Call, Reading
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.rowwise import rowwise
from ipubuild.ipu.compiler.plan.lower.softmax import Scoring
from ipubuild.ipu.compiler.plan.lower.spreading import spread
from ipubuild.ipu.compiler.plan.lower.views import View, concatenated, view_of
from ipubuild.ipu.compiler.plan.prices import PAIRABLE_ROWS

Source = TypeVar("Source", bound=View | Deferred)


class Lowering:
    """Unless it `folds`, even its work on weights is done on the device.

    Its kernels write in `precision`, and read weights in `weights`. Other operands are read as they are.
    """

    def __init__(
        self,
        work: Work,
        op: str = "",
        attributes: Mapping[str, Any] | None = None,
        folds: bool = True,
        precision: Precision = "fp16",
        weights: Precision = "fp16",
    ) -> None:
        self.work, self._op, self._attributes, self._folds = work, op, dict(attributes or {}), folds
        self._precision, self._weights = precision, weights
        self._parts, self._conversions = 0, count()

    def result(self, name: str, operands: Sequence[Stored | Pending]) -> Operand:
        """Folds the operator into a weight of this name, or else lowers it."""
        given = [Operand(held, self) for held in operands]
        operator = ops.operator(self._op, self._attributes)
        folded = self._fold(name, self._op, self._attributes, given)
        return folded or cast(Operand, operator.lower(self, *given))

    def part(self) -> Work:
        """A site for one more step that the operator did not name."""
        self._parts += 1
        is_whole = self._op in ("transpose", "broadcast") and self._parts == 1
        return self.work if is_whole else (self.work / "part").at(self._parts - 1)

    def folded(self, op: str, operands: Sequence[Operand], **attributes: Any) -> Operand | None:
        """The same work on the same weights has the same name, and so is stored once."""
        if not (names := [each.static.node.name for each in operands if each.static]):
            return None
        digest = blake3(repr((names, attributes)).encode()).hexdigest(8)
        return self._fold(f"{names[0]}~{op}.{digest}", op, attributes, operands)

    def weight(self, static: statics.Static) -> Operand:
        node = self.work.draft.parameters.setdefault(static.node.name, static).node
        if node != static.node:
            raise BuildError(f"{node.name}: this name is also that of a work site. Rename it.")
        return Operand(Stored(view_of(node.name, node.shape), len(node.shape) - 1, static), self)

    def apply(self, role: str, op: str, *operands: Operand, **attributes: Any) -> Operand:
        inner = Lowering(self.work / role, op, attributes, self._folds, self._precision, self._weights)
        return evolve(inner.result(f"{inner.work.site}~", [each.held for each in operands]), reader=self)

    def constant(self, role: str, values: ArrayLike) -> Operand:
        return self.weight(statics.given(constant((self.work / role).site, values), self.work.operation))

    def joined(self, parts: Sequence[Operand], axis: int) -> Operand:
        rank = len(parts[0].shape)
        largest = max(parts, key=lambda part: (not part.is_weight, math.prod(part.shape)))
        axis, row_axis = axis % rank, largest.row_axis
        turned = [part.in_rows_along(row_axis) for part in parts]
        fixed = {part.precision for part in turned if not self.work.draft.is_plain_weight(part.stored().view)}
        precision = "fp32" if fixed == {"fp32"} else self._precision
        views = [self.converted(part, precision).stored().view for part in turned]
        at = rank - 1 if axis == row_axis else axis - (axis > row_axis)
        return Operand(Stored(concatenated(views, at), row_axis), self)

    def converted(self, x: Operand, precision: Precision) -> Operand:
        """The same array in this precision. Weights are stored so, and anything else takes a kernel."""
        if x.precision == precision:
            return x
        if self.work.draft.is_plain_weight(view := x.stored().view):
            return Operand(Stored(self.work.draft.in_fp32(view), x.row_axis), self)
        work = (self.work / fusion.CONVERT).at(next(self._conversions))
        inputs = {"x": self._input(x, x.shape, x.row_axis, False, is_first=True)}
        term = fusion.Term(work, fusion.CONVERT, fusion.CONVERT, Expression("x", ()), inputs, precision)
        return Operand(self._pending(term, x.shape, x.row_axis).stored(), self)

    def elementwise(self, expression: Expression, operands: Mapping[str, Operand]) -> Operand:
        prices, measured = {*expression.priced_as}, get_args(Measured)
        if not (expression.text and prices and prices <= {*measured}):
            raise BuildError(f"{self._op} needs an expression, and `priced_as` with some of {measured}.")
        shape = broadcast(*(each.shape for each in operands.values()))
        whole = [each.row_axis for each in operands.values() if each.shape == shape and not each.is_weight]
        row_axis = whole[0] if whole else len(shape) - 1
        label, numbers = self._settings(expression)

        def term(fuses: bool) -> fusion.Term:
            inputs = {
                name: self._input(each, shape, row_axis, fuses, is_first=not index)
                for index, (name, each) in enumerate(operands.items())
            }
            return fusion.Term(self.work, self._op, label, expression, {**inputs, **numbers}, self._precision)

        if not fusion.fits(chosen := term(fuses=True), shape):
            chosen = term(fuses=False)
        return self._pending(chosen, shape, row_axis)

    def repeated(self, x: Operand, shape: Shape) -> Operand:
        """A broadcast along the rows. A kernel does it, as copies would move one column at a time."""
        inputs = {"x": self._input(x, shape, x.row_axis, False, is_first=True)}
        precision = self._weights if self.work.draft.is_plain_weight(x.stored().view) else x.precision
        term = fusion.Term(self.part(), "broadcast", "broadcast", Expression("x", ()), inputs, precision)
        return self._pending(term, shape, x.row_axis)

    def rowwise(self, kernel: Kernel, *operands: Operand, **arguments: float) -> Operand:
        extents = [MATRIX, *(extent for _, extent in kernel.reads[1:])]
        sound = len(operands) == len(extents) and {*extents} <= {MATRIX, ROW, COLUMN}
        if not sound or [extent for _, extent in kernel.writes] not in ([MATRIX], [COLUMN]):
            raise BuildError(f"{self.work.operation}: the kernel {kernel.name} does not suit rowwise.")
        readings = [
            Reading(
                self.work / name, self._read(operand.matrix() if extent == MATRIX else operand.view()), extent
            )
            for name, operand, extent in zip(kernel.operands, operands, extents, strict=False)
        ]
        shape = operands[0].shape
        deferred = rowwise(
            self._op, Call(self.work, kernel, shape, readings, arguments, precision=self._precision)
        )
        if kernel.writes[0][1] == COLUMN:
            return self._in_order(deferred.view())
        return Operand(Pending(shape, len(shape) - 1, deferred), self)

    def reduced(self, x: Operand, *, maximum: bool = False, multiplier: float = 1) -> Operand:
        depth, *shape = x.shape
        if depth == 1 and multiplier == 1:
            return x.reshaped(*shape)
        stack = self._read(x.view()).reshaped(depth, -1, shape[-1])
        return self._in_order(
            stacks.reduced(self.work, stack, maximum, multiplier, self._precision).reshaped(*shape)
        )

    def product(self, left: Operand, right: Operand, *, prefer_fp8: bool) -> Operand:
        work = self.work
        format = work.choose_format(work.name, prefer_fp8)
        shape = *left.shape[:-1], right.shape[-2]
        result = products.dense(work, format, math.prod(shape[:-1]), left.matrix(), right.view())
        if isinstance(result, View):
            return self._in_order(result.reshaped(*shape))
        leaf = fusion.Leaf(result, MATRIX, result)
        return Operand(Pending(shape, len(shape) - 1, result.alone, leaf), self)

    def attention(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        scale: float,
        causal: bool,
        mask: Operand | None,
        padding: Operand | None,
    ) -> Operand:
        masks = self._read(mask.view()) if mask else None, padding.view() if padding else None
        scoring = Scoring(scale, 0 if causal else None, *masks)
        queries, keys = q.view(), k.view()
        values = attention.Values(v.stored().view, True) if v.row_axis == 1 else attention.Values(v.view())
        return self._in_order(attention.attention(self.work, queries, keys, values, scoring))

    def lookup(self, table: Operand, indices: Operand) -> Operand:
        return lookups.lookup(self.work, table, indices, self._precision)

    def window(self, x: Operand, axis: int, size: int) -> Operand:
        work, draft, shape = self.work, self.work.draft, resized(x.shape, axis, size)
        newest = self.converted(x, self._precision).view()
        whole = Layout((0, math.prod(shape[:-1])), (0, shape[-1]))
        layout = spread(whole, work.tiles, self._precision, least_rows=PAIRABLE_ROWS)
        kept = Value(work.operation, layout, OwnerMap(), self._precision, 0, "state", draft.iterations)
        state = draft.define((work / "state").site, kept)
        moved = concatenated([view_of(state, shape).sliced(axis, 1, size), newest], axis)
        draft.state[state] = (work / "moved").copy(moved, layout)
        return self._in_order(view_of(draft.state[state], shape))

    def _settings(self, expression: Expression) -> tuple[str, dict[str, float]]:
        """Numbers that the expression names are arguments. Other attributes go in the kernel's name."""
        named = set(re.findall(r"\w+", expression.text))
        numbers = {
            name: float(each)
            for name, each in self._attributes.items()
            if type(each) in (int, float) and name in named
        }
        others = {name: each for name, each in self._attributes.items() if each and name not in numbers}
        words = [name if each is True else f"{name}_{each}" for name, each in others.items()]
        return re.sub(r"\W", "_", "_".join([self._op, *words]), flags=re.ASCII), numbers

    def _read(self, source: Source) -> View | Source:
        is_widened = self._weights == "fp32" and isinstance(source, View)
        if is_widened and self.work.draft.is_plain_weight(view := cast(View, source)):
            return self.work.draft.in_fp32(view)
        return source

    def _in_order(self, view: View) -> Operand:
        return Operand(Stored(view, len(view.shape) - 1), self)

    def _fold(
        self, name: str, op: str, attributes: dict[str, Any], operands: Sequence[Operand]
    ) -> Operand | None:
        known = [each.static for each in operands if each.static]
        if len(known) < len(operands) or not (self._folds and ops.operator_class(op).folds):
            return None
        static, before = statics.derived(name, op, attributes, known), operands[0].stored()
        shape = static.node.shape
        if op == "reshape" and before.row_axis == len(before.shape) - 1 and shape[-1] == before.shape[-1]:
            # The matrix is the same, and is not stored again.
            return Operand(Stored(before.view.reshaped(*shape), len(shape) - 1, static), self)
        return self.weight(static)

    def _input(
        self, x: Operand, shape: Shape, row_axis: int, fuses: bool, is_first: bool
    ) -> fusion.Term | fusion.Leaf | float:
        is_alike = fuses and (x.shape, x.row_axis) == (shape, row_axis)
        if is_alike and isinstance(x.held, Pending) and x.held.term and not x.held.deferred.written:
            return x.held.term
        if x.static and math.prod(x.shape) == 1 and (number := x.static.known()) is not None:
            return float(number.item())
        ranked = x.reshaped(*(1,) * (len(shape) - len(x.shape)), *x.shape)
        view = self._read(ranked.in_rows_along(row_axis).stored().view)
        *others, width = moved_last(shape, row_axis)
        is_wide = view.shape[-1] == width
        if view.rows == 1 and not (is_first and is_wide and math.prod(others) == 1):
            return fusion.Leaf(view, ROW if is_wide else ELEMENT, x.stored())
        extent = MATRIX if is_wide else COLUMN
        return fusion.Leaf(view.broadcast((*others, view.shape[-1])), extent, x.stored())

    def _pending(self, term: fusion.Term, shape: Shape, row_axis: int) -> Operand:
        deferred = fusion.deferred(term, moved_last(shape, row_axis))
        return Operand(Pending(shape, row_axis, deferred, term), self)
