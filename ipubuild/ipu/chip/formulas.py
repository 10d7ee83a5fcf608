"""The formulas in a kernel's description: integer arithmetic on its arguments, written as in Python."""

import ast
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ipubuild.ipu.chip import cycles
from ipubuild.ipu.chip.calls import Kernel
from ipubuild.ipu.chip.chip import Ints, ceil_div, round_up
from ipubuild.ipu.chip.formats import BYTES, matrix_bytes

_LONGEST = 200
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.BitOr: operator.or_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{precision: functools.partial(matrix_bytes, precision=precision) for precision in BYTES},
    "padded": lambda columns: round_up(columns, 16),
    "panels": lambda columns: ceil_div(columns, 16),
    "padded_fp8": lambda columns: round_up(columns, 32),
    **cycles.BY_NAME,
}


def extents(kernel: Kernel, arguments: Ints) -> list[Ints]:
    """How many bytes each operand spans. `arguments` has a row for each call."""
    named = _named(dict(kernel.arguments), arguments)
    return [_evaluate(extent, named, len(arguments)) for _, extent in (*kernel.reads, *kernel.writes)]


def priced(kernel: Kernel, arguments: Ints, addresses: Ints) -> Ints:
    """The cycles of each call. In their formula, an operand's name stands for its address."""
    named = _named(kernel.operands, addresses) | _named(dict(kernel.arguments), arguments)
    clearing = "" if kernel.keeps_padding else " + clear(rows, columns)"
    return _evaluate(kernel.cycles + clearing, named, len(arguments))


def _named(names: Iterable[str], table: Ints) -> dict[str, Ints]:
    return dict(zip(names, table.T.astype(np.int64), strict=True))


def _evaluate(formula: str, variables: Mapping[str, Ints], calls: int) -> Ints:
    """Its value for each call. A formula may come from a damaged package, and then this raises ValueError."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(number)):
                return np.int64(number)
            case ast.Name(id=name):
                return variables[name]
            case ast.BinOp(left=left, op=sign, right=right):
                return _OPERATORS[type(sign)](value(left), value(right))
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return _FUNCTIONS[name](*map(value, arguments))
        raise ValueError(ast.unparse(node))

    try:
        return np.broadcast_to(value(_parsed(formula)), calls).astype(np.int64)
    except (SyntaxError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise ValueError(f"the formula {formula!r:.80} is not valid ({error!r:.80})") from None


@functools.lru_cache(1024)
def _parsed(formula: str) -> ast.expr:
    if len(formula) > _LONGEST:
        raise ValueError(f"it is longer than {_LONGEST} characters")
    return ast.parse(formula, mode="eval").body
