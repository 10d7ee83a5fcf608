"""Generates one kernel for a tree of elementwise operators, with FP32 between them."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from attrs import define, field, frozen
from blake3 import blake3

from ipubuild.compiler.ops._lowering import Expression
from ipubuild.compiler.plan.draft import Work
from ipubuild.compiler.plan.rowwise import ELEMENT, EXTENTS, Reading, rowwise
from ipubuild.compiler.plan.views import View
from ipubuild.target.calls import MATRIX, ROW, SIZES, Kernel, Source
from ipubuild.target.chip import ceil_div

_MOST_TERMS = 16
_MOST_INPUTS = 8
_MANY_REPEATS = 32
_LONGEST_NAME = 40


@frozen(eq=False)
class Leaf:
    """`source` is the same object for two leaves that have the same elements."""

    view: View
    extent: str
    source: object


@frozen(eq=False)
class Term:
    """One operator. `label` has its name, and any attribute that its expression depends on."""

    op: str
    label: str
    expression: Expression
    inputs: dict[str, "Term | Leaf | float"]

    def parts(self) -> Iterator["Term | Leaf | float"]:
        yield self
        for each in self.inputs.values():
            yield from each.parts() if isinstance(each, Term) else [each]


def fits(work: Work, term: Term, shape: tuple[int, ...]) -> bool:
    """Whether it can be one call, which holds all its operands at once."""
    parts = list(term.parts())
    terms = sum(isinstance(part, Term) for part in parts)
    matrices = {id(part.source) for part in parts if isinstance(part, Leaf) and part.extent == MATRIX}
    held = (len(matrices) + 1) * ceil_div(2 * math.prod(shape), work.tiles)
    is_small = terms <= _MOST_TERMS and len(parts) - terms <= _MOST_INPUTS
    return is_small and (len(matrices) <= 2 or held <= work.draft.budget)


def write(work: Work, term: Term, shape: tuple[int, ...]) -> View:
    """`shape` has the axis of the rows last."""
    code = _Code(work, _groups(work, term, math.prod(shape[:-1])))
    result = code.of(term, work)
    priced = Counter(each for part in code.terms for each in part.expression.priced_as) or Counter(["add"])
    broadcasts = sum(reading.extent != MATRIX for reading in code.readings)
    counts = f"{priced['add']}, {priced['gelu']}, {priced['bias_gelu']}, {broadcasts}"
    kernel = Kernel(
        code.name(),
        {f"x{index}": reading.extent for index, reading in enumerate(code.readings)},
        {"out": MATRIX},
        SIZES | dict.fromkeys(code.numbers, "float"),
        f"chain(rows, padded(columns), {counts})",
        "elementwise",
        keeps_padding=True,
        source=Source("elementwise.c", {"EXPRESSION": f"({{ {' '.join(code.lines)} {result}; }})"}),
    )
    return rowwise(work, term.op, kernel, shape, code.readings, code.numbers, code.groups)


def _groups(work: Work, term: Term, rows: int) -> int:
    """An operand may have one row for each of a few groups of rows, as a gate has for each image."""
    leaves = [part for part in term.parts() if isinstance(part, Leaf) and part.extent == MATRIX]
    counts = [rows // leaf.view.repeats for leaf in leaves if leaf.view.repeats >= _MANY_REPEATS]
    return max((count for count in counts if count <= work.tiles and work.draft.rewrites), default=1)


@define
class _Code:
    """C that gives each term, operand and number a variable."""

    work: Work
    groups: int
    lines: list[str] = field(factory=list)
    terms: list[Term] = field(factory=list)
    readings: list[Reading] = field(factory=list)
    numbers: dict[str, float] = field(factory=dict)
    _outline: list[str] = field(factory=list)  # As `lines`, but the same after an edit to an expression.
    _variables: dict[object, str] = field(factory=dict)

    def of(self, part: Term | Leaf | float, work: Work) -> str:
        if isinstance(part, Term):
            return self._variables.get(part) or self._term(part, work)
        if not isinstance(part, Leaf):
            self.numbers[name := f"number{len(self.numbers)}"] = part
            return self._line(f"NUMBER({name})")
        key = id(part.source), part.extent
        if key not in self._variables or not work.draft.rewrites:
            reading = self._reading(part, work)
            self._variables[key] = self._line(f"{EXTENTS[reading.extent]}(x{len(self.readings)})")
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
        view, each = leaf.view.reshaped(leaf.view.rows, leaf.view.shape[-1]), leaf.view.rows // self.groups
        if leaf.extent in (ROW, ELEMENT):
            return Reading(work, view.broadcast((self.groups, view.shape[-1])), leaf.extent)
        if (
            leaf.extent == MATRIX
            and work.draft.rewrites
            and each >= _MANY_REPEATS
            and leaf.view.repeats % each == 0
        ):
            return Reading(work, view.taken(0, np.arange(self.groups) * each), ROW)
        return Reading(work, leaf.view, leaf.extent)

    def _term(self, term: Term, work: Work) -> str:
        given = {name: self.of(each, work / _role(term, name)) for name, each in term.inputs.items()}
        named = " ".join(f"Floats {name} = {variable};" for name, variable in given.items())
        self.terms.append(term)
        self._variables[term] = self._line(
            f"({{ {named} {term.expression.text}; }})", f"{term.label} {given}"
        )
        return self._variables[term]

    def _line(self, value: str, outline: str = "") -> str:
        variable = f"value{len(self.lines)}"
        self.lines.append(f"Floats {variable} = {value};")
        self._outline.append(outline or value)
        return variable


def _role(term: Term, name: str) -> str:
    """Recipes know the vector of an add as its bias."""
    leaf = term.inputs[name]
    is_bias = (term.op, name) == ("add", "y") and isinstance(leaf, Leaf) and leaf.extent == ROW
    return "bias" if is_bias else name
