"""What matters in a module's source: its syntax tree without comments or docstrings, and what it imports."""

import ast
import marshal
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.errors import BuildError
from ipubuild.store.blob import digest_of

_NAMING = (ast.Import, ast.ImportFrom, ast.Attribute)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


class Analysis(NamedTuple):
    fingerprint: str
    imports: list[str]  # Dotted names, whose last part may be an attribute and not a module.
    lazy: dict[str, str]  # For a module with `__getattr__`: where type checkers are told each name is from.


def analyse(source: bytes, path: Path, package: str) -> Analysis:
    try:
        tree = ast.parse(source, path)
    except (SyntaxError, ValueError) as error:
        raise BuildError(f"{path} is not valid Python: {error}") from None
    imports: set[str] = set()
    bound: dict[str, str] = {}
    attributes: set[tuple[str, str]] = set()
    lazy: dict[str, str] = {}
    running: list[ast.AST] = []
    fingerprint = digest_of(marshal.dumps(_plain(tree, running), 2))  # Later versions show object identity.
    for node in running:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, dotted in _imported(node, package):
                imports.add(dotted)
                bound[name] = name if dotted.startswith(f"{name}.") else dotted
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            attributes.add((node.value.id, node.attr))
    imports.update(f"{bound[name]}.{attribute}" for name, attribute in attributes if name in bound)
    nodes = ast.walk(tree) if b"__getattr__" in source else ()  # A fresh clone analyses every module.
    if any(isinstance(node, ast.FunctionDef) and node.name == "__getattr__" for node in nodes):
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                lazy.update(_imported(node, package))
    return Analysis(fingerprint, sorted(imports), lazy)


def _plain(node: object, running: list[ast.AST]) -> Any:
    """A tree as lists, less docstrings. `running` gets imports and attributes outside `if TYPE_CHECKING`."""
    if isinstance(node, list):
        return [_plain(item, running) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, _NAMING):
        running.append(node)
    elif isinstance(node, _DOCUMENTED):
        node.body = [statement for statement in node.body if not _is_inert(statement)]
    elif isinstance(node, ast.If) and _is_for_checkers(node.test):
        return ["If", _plain(node.test, []), _plain(node.body, []), _plain(node.orelse, running)]
    return [type(node).__name__, *[_plain(getattr(node, field, None), running) for field in node._fields]]


def _is_for_checkers(test: ast.expr) -> bool:
    is_name = isinstance(test, ast.Name | ast.Attribute)
    return is_name and ast.unparse(test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING")


def _is_inert(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)


def _imported(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, str]]:
    """The name that each alias binds, and the dotted name that it asks for."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.asname or alias.name.partition(".")[0], alias.name
    elif node.level <= len(package.split(".") if package else ()):
        module = resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            yield alias.asname or alias.name, f"{module}.{alias.name}"
