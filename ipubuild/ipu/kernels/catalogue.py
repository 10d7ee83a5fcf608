"""Finds the installed source of a kernel that a package describes.

The simulator builds native code from it, and a package is not to be trusted. So each kernel that this gives
stays inside the operands of its description, and has no C from the package but plain arithmetic.
"""

import ast
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, product

import numpy as np
from attrs import evolve

from ipubuild.ipu.chip import kernels
from ipubuild.ipu.chip.calls import DOWN, LOADS, TILED, Kernel
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.chip.formats import Precision
from ipubuild.ipu.kernels.sources import sources_of

_MOST_VALUES, _LONGEST_VALUE = 64, 400
_CHARACTERS = re.compile(r"[\w .,()*/+<=>!-]*", re.ASCII)
_SUFFIX = re.compile(r"(?<=[\d.])f\b")  # That of 0.5f.


def installed(kernel: Kernel, values: Sequence[str] = ()) -> Kernel | None:
    """The same kernel with its source, if it is a built-in one. A generated kernel needs its `values`."""
    own = _generated(kernel, values) if values else _written().get(kernel.name)
    is_same = own and evolve(own, cycles="", source=None) == evolve(kernel, cycles="", source=None)
    return own if is_same else None


def has_rows(kernel: Kernel, arguments: Ints) -> bool:
    """Whether each TILED or DOWN operand has all the rows that its calls read, which no extent says."""
    named = dict(zip(dict(kernel.arguments), arguments.T.astype(np.int64), strict=True))
    for name, extent in kernel.reads if kernel.kind == "elementwise" else ():
        if _form(name, extent) == TILED and (named[f"{name}_rows"] < named["rows"]).any():
            return False
        if _form(name, extent) == DOWN:
            first = named["first_row"]
            if ((first < 0) | (first + named["rows"] > named[f"{name}_columns"])).any():
                return False
    return True


def written() -> Iterator[Kernel]:
    """Every variant of the kernels that have a file of their own."""
    either = False, True
    precisions: list[Precision] = ["fp16", "fp8"]
    yield from (kernels.COPY, kernels.ZERO, kernels.CAST, kernels.SUM, kernels.MERGE, kernels.FINISH)
    yield from (kernels.TRANSPOSE, kernels.in_fp32(kernels.TRANSPOSE, kernels.TRANSPOSE.operands))
    yield from (kernels.gemm(each, unchecked) for each, unchecked in product(precisions, either))
    for each, mask_rows, padding, causal in product(precisions, range(3), either, either):
        for fp32_mask in either[: 1 + bool(mask_rows)]:
            yield kernels.softmax(each, mask_rows, padding, causal, fp32_mask)
    by_rows = [kernels.LAYERNORM, kernels.RMSNORM, kernels.ROW_SOFTMAX, *map(kernels.reduce, either)]
    in_parts = dict.fromkeys(part for each in by_rows for part in kernels.in_parts(each))
    for kernel in *by_rows, *in_parts, *map(kernels.stack, either):
        names = [name for name, extent in (*kernel.reads, *kernel.writes) if "fp16(" in extent]
        for count in range(len(names) + 1):
            yield from (kernels.in_fp32(kernel, some) for some in combinations(names, count))


@functools.cache
def _written() -> dict[str, Kernel]:
    return {kernel.name: kernel for kernel in written()}


def _generated(kernel: Kernel, values: Sequence[str]) -> Kernel | None:
    forms = [_form(name, extent) for name, extent in kernel.reads]
    numbers = [f"number{index}" for index in range([*dict(kernel.arguments).values()].count("float"))]
    if not all(forms) or len(values) > _MOST_VALUES:
        return None
    loads = {f"{LOADS[form]}(x{index})" for index, form in enumerate(forms)}
    loads |= {f"NUMBER({name})" for name in numbers}
    for index, text in enumerate(values):
        if text not in loads and not _is_arithmetic(text, {f"value{earlier}" for earlier in range(index)}):
            return None
    in_fp32 = [name for name, extent in (*kernel.reads, *kernel.writes) if "fp32(" in extent]
    return evolve(kernels.in_fp32(kernels.elementwise("", forms, numbers, values), in_fp32), name=kernel.name)


def _form(operand: str, extent: str) -> str:
    """Which of the extents in LOADS this is, if any."""
    return next((form for form in LOADS if form.format(operand) == extent.replace("fp32(", "fp16(")), "")


def _is_arithmetic(text: str, names: Collection[str]) -> bool:
    """Whether C only works out a vector from the named ones. Such C is also Python, less its suffixes."""

    def is_vector(node: ast.expr) -> bool:
        match node:
            case ast.Name(id=name):
                return name in names
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return is_vector(operand)
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right=right):
                return has_vector(left, right)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return name in _functions() and all(map(is_argument, arguments))
        return False

    def has_vector(*sides: ast.expr) -> bool:
        others = [each for each in sides if not _is_number(each)]
        return bool(others) and all(map(is_vector, others))

    def is_argument(node: ast.expr) -> bool:
        if isinstance(node, ast.Compare):
            return len(node.ops) == 1 and has_vector(node.left, *node.comparators)
        return _is_number(node) or is_vector(node)

    try:
        is_plain = len(text) <= _LONGEST_VALUE and _CHARACTERS.fullmatch(text)
        return bool(is_plain) and is_vector(ast.parse(_SUFFIX.sub(" ", text), mode="eval").body)
    except (SyntaxError, RecursionError):
        return False


def _is_number(node: ast.expr) -> bool:
    node = node.operand if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) else node
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


@functools.cache
def _functions() -> set[str]:
    """Those of the headers that give a vector and take no pointer."""
    text = b"\n".join(sources_of("functions.h").values()).decode()
    return set(re.findall(r"(?m)^INLINE Floats (\w+)\([\w ,]*\)", text))
