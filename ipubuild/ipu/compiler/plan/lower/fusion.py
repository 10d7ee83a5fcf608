"""Generates one kernel for a tree of elementwise operators, with FP32 between them."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import product

import numpy as np
from attrs import define, evolve, field, frozen
from blake3 import blake3

from ipubuild.ipu.chip.calls import ELEMENT, LOADS, MATRIX, PARTIALS, ROW, TILED
from ipubuild.ipu.chip.chip import ceil_div
from ipubuild.ipu.chip.formats import BYTES, Precision
from ipubuild.ipu.chip.kernels import elementwise
from ipubuild.ipu.compiler.ops._lowering import Expression
from ipubuild.ipu.compiler.plan.lower.calls import Call, Reading
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.rowwise import rowwise
from ipubuild.ipu.compiler.plan.lower.sums import Sum
from ipubuild.ipu.compiler.plan.lower.views import View

CONVERT = "convert"  # The term that only changes a precision.
_MOST_TERMS = 16
_MOST_INPUTS = 8
_MANY_REPEATS = 32
_LONGEST_NAME = 40
_NAME = re.compile(r"(?<![\w.])\w+")


@frozen(eq=False)
class Leaf:
    """`identity` is the same object for two leaves that have the same elements."""

    source: View | Sum
    extent: str
    identity: object


@frozen(eq=False)
class Term:
    """One operator. `label` has its name, and any attribute that its expression depends on.

    `precision` is that of its result, if that is stored.
    """

    work: Work
    op: str
    label: str
    expression: Expression
    inputs: dict[str, "Term | Leaf | float"]
    precision: Precision = "fp16"

    def parts(self) -> Iterator["Term | Leaf | float"]:
        yield self
        for each in self.inputs.values():
            yield from each.parts() if isinstance(each, Term) else [each]

    def leaves(self) -> list[Leaf]:
        return [part for part in self.parts() if isinstance(part, Leaf)]


def fits(term: Term, shape: tuple[int, ...]) -> bool:
    """Whether it can be one call, which holds all its operands at once."""
    work, parts = term.work, list(term.parts())
    terms = sum(isinstance(part, Term) for part in parts)
    matrices = {id(part.identity) for part in term.leaves() if part.extent == MATRIX}
    held = (len(matrices) + 1) * ceil_div(BYTES[term.precision] * math.prod(shape), work.tiles)
    is_small = terms <= _MOST_TERMS and len(parts) - terms <= _MOST_INPUTS
    return is_small and (len(matrices) <= 2 or held <= work.draft.budget)


def deferred(term: Term, shape: tuple[int, ...]) -> Deferred:
    """`shape` has the axis of the rows last. It can be computed with or without a sum, and tiled vectors."""
    work = term.work
    plain = _Code(work, _groups(work, term, math.prod(shape[:-1])))
    calls, may_vary = [plain.call(term, shape)], plain.groups == 1
    vectors = [reading for reading in plain.readings if reading.extent != MATRIX]
    can_tile = may_vary and vectors and not calls[0].fp32_operands and all(map(_can_tile, vectors))
    sums = [leaf.source for leaf in term.leaves() if isinstance(leaf.source, Sum) and may_vary]
    variants = [*product([None, *sums[:1]], [False, True] if can_tile else [False])]
    calls += [_Code(work, 1, fused, tiles).call(term, shape) for fused, tiles in variants[1:]]
    return rowwise(term.op, *calls)


def _can_tile(reading: Reading) -> bool:
    """Whether it is a row from a weight that has only one."""
    name, *others = reading.view().sources
    weight = reading.work.draft.parameters.get(name)
    return reading.extent == ROW and not others and weight is not None and {*weight.node.shape[:-1]} <= {1}


def _groups(work: Work, term: Term, rows: int) -> int:
    """An operand may have one row for each of a few groups of rows, as a gate has for each image."""
    views = [leaf.source for leaf in term.leaves() if isinstance(leaf.source, View) and leaf.extent == MATRIX]
    counts = [rows // view.repeats for view in views if view.repeats >= _MANY_REPEATS]
    return max((count for count in counts if count <= work.tiles), default=1)


@define
class _Code:
    """C that gives each term, operand and number a variable. It adds up the partials of `fused` itself."""

    work: Work
    groups: int
    fused: Sum | None = None
    tiles_rows: bool = False
    lines: list[str] = field(factory=list)
    terms: list[Term] = field(factory=list)
    readings: list[Reading] = field(factory=list)
    numbers: dict[str, float] = field(factory=dict)
    _outline: list[str] = field(factory=list)  # As `lines`, but the same after an edit to an expression.
    _variables: dict[object, str] = field(factory=dict)

    def call(self, term: Term, shape: tuple[int, ...]) -> Call:
        self.of(term, self.work)
        kernel = elementwise(self.name(), [each.extent for each in self.readings], self.numbers, self.lines)
        kernel = evolve(kernel, cycles=self._price())
        return Call(self.work, kernel, shape, self.readings, self.numbers, self.groups, term.precision)

    def of(self, part: Term | Leaf | float, work: Work) -> str:
        if isinstance(part, Term):
            return self._variables.get(part) or self._term(part, work)
        if not isinstance(part, Leaf):
            self.numbers[name := f"number{len(self.numbers)}"] = part
            return self._line(f"NUMBER({name})")
        key = id(part.identity), part.extent
        if key not in self._variables:
            reading = self._reading(part, work)
            self._variables[key] = self._line(f"{LOADS[reading.extent]}(x{len(self.readings)})")
            self.readings.append(reading)
        return self._variables[key]

    def name(self) -> str:
        """Such as `add`, `add_mr` for a matrix and a row, or `add_relu_4f2a9c` for a chain."""
        name = "_".join(term.label for term in self.terms)
        if len(self.terms) > 1 or len(self._outline) != 1 + len(self.terms[0].inputs):
            return f"{name[:_LONGEST_NAME]}_{blake3(repr(self._outline).encode()).hexdigest(3)}"
        letters = "".join(line[0].lower() for line in self._outline[:-1])
        return f"{name}_{letters}" if {*letters} != {"m"} else name

    def _reading(self, leaf: Leaf, work: Work) -> Reading:
        """A row is sent once to each tile that needs it, and not once for each time that it is needed."""
        source, extent = leaf.source, leaf.extent
        if isinstance(source, Sum):
            return Reading(work, *((source, PARTIALS) if source is self.fused else (source.alone, MATRIX)))
        view, each = source.reshaped(source.rows, source.shape[-1]), source.rows // self.groups
        if extent in (ROW, ELEMENT):
            rows = view.broadcast((self.groups, view.shape[-1]))
        elif extent == MATRIX and each >= _MANY_REPEATS and not source.repeats % each:
            rows, extent = view.taken(0, np.arange(self.groups) * each), ROW
        else:
            return Reading(work, source, extent)
        return Reading(work, rows, TILED if self.tiles_rows else extent)

    def _price(self) -> str:
        """By the rules in docs/simulator.md."""
        if self.terms[0].op == CONVERT:
            return "narrow(rows * 16 * panels(columns))"
        priced = Counter([each for part in self.terms for each in part.expression.priced_as] or ["add"])
        broadcasts = sum(reading.extent not in (MATRIX, PARTIALS) for reading in self.readings)
        # A tiled row lies as the matrix does within each panel, so a panel counts as one long row.
        sizes = "panels(columns), 16 * rows" if self.tiles_rows else "rows, padded(columns)"
        further = sum(map(self._adds_to_sum, self.terms))
        counts = f"{priced['add'] - further}, {priced['gelu']}, {priced['bias_gelu']}, {broadcasts}"
        if self.fused:
            return f"summed_chain({sizes}, count + {further}, {counts})"
        return f"chain({sizes}, {counts})"

    def _adds_to_sum(self, term: Term) -> bool:
        """Whether it only adds an operand to the sum, which then has one more partial."""

        def is_sum(part: Term | Leaf | float) -> bool:
            if isinstance(part, Term):
                return self._adds_to_sum(part)
            return isinstance(part, Leaf) and part.source is self.fused

        others = [each for each in term.inputs.values() if not is_sum(each)]
        return term.op == "add" and len(others) == 1 and isinstance(others[0], Leaf)

    def _term(self, term: Term, work: Work) -> str:
        given = {name: self.of(each, work / _role(term, name)) for name, each in term.inputs.items()}
        self.terms.append(term)
        value = _NAME.sub(lambda name: given.get(name[0], name[0]), term.expression.text)
        self._variables[term] = self._line(value, f"{term.label} {given}")
        return self._variables[term]

    def _line(self, value: str, outline: str = "") -> str:
        self.lines.append(value)
        self._outline.append(outline or value)
        return f"value{len(self.lines) - 1}"


def _role(term: Term, name: str) -> str:
    """Recipes know the vector of an add as its bias."""
    leaf = term.inputs[name]
    is_bias = (term.op, name) == ("add", "y") and isinstance(leaf, Leaf) and leaf.extent == ROW
    return "bias" if is_bias else name
