"""The table of operators. Each is the one Operator class in the file of its name. See docs/operators.md.

They import nothing of the planner, so a change to that leaves the reference, and its verdicts, standing.
"""

import functools
import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from ipubuild.core import codec
from ipubuild.core.errors import BuildError, suggestion
from ipubuild.ipu.compiler.ops._base import Operator


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


@functools.cache
def operator_class(op: str) -> type[Operator]:
    module = None
    try:
        if op.isidentifier() and not op.startswith("_"):
            module = import_module(f"{__package__}.{op}")
    except ModuleNotFoundError as error:
        if error.name != f"{__package__}.{op}":
            raise
    if module is None:
        raise BuildError(f"there is no operator {op!r}. {suggestion(op, names())}")
    classes = [each for each in vars(module).values() if isinstance(each, type)]
    own = [each for each in classes if issubclass(each, Operator) and each.__module__ == module.__name__]
    if len(own) != 1:
        raise BuildError(f"{module.__name__} must define one Operator class, and has {len(own)}.")
    if "__attrs_attrs__" not in vars(own[0]):
        raise BuildError(f"{module.__name__}: {own[0].__name__} needs the decorator @frozen.")
    return own[0]


def operator(op: str, attributes: Mapping[str, Any]) -> Operator:
    return codec.structure(attributes, operator_class(op), op)
