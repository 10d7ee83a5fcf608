"""What matters in a module's source: its syntax tree without comments, and what it imports.

Docstrings count, since code can read them. Those of ipubuild itself do not: its stages read none.
"""

import ast
import marshal
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.core.errors import BuildError
from ipubuild.core.store.blob import digest_of

_NAMING = {ast.Import, ast.ImportFrom, ast.Attribute}
_DOCUMENTED = {ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef}
EVERY = "<every module>"  # As the last part of an import, it stands for all the modules of a package.
_BY_NAME = re.compile(r"(importlib\.)?import_module\(f['\"]{__package__}\.{")


class Analysis(NamedTuple):
    fingerprint: str
    imports: list[str]  # Dotted names, whose last part may be an attribute and not a module.
    lazy: dict[str, str]  # For a module with `__getattr__`: where type checkers are told each name is from.


def analyse(source: bytes, path: Path, package: str) -> Analysis:
    try:
        tree = ast.parse(source, path)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BuildError(f"{path} is not valid Python: {error}") from None
    lazy = _lazy(tree, package) if b"__getattr__" in source else {}
    imports = {f"{package}.{EVERY}"} if b"import_module" in source and _imports_by_name(tree) else set()
    running: list[ast.AST] = []
    is_ours = package.partition(".")[0] == "ipubuild"
    # Later versions of marshal's format show object identity.
    fingerprint = digest_of(marshal.dumps(_flat(tree, running, is_ours), 2))
    bound: defaultdict[str, set[str]] = defaultdict(set)  # Two scopes may give one name two meanings.
    attributes: set[tuple[str, str]] = set()
    for node in running:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            attributes.add((node.value.id, node.attr))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for name, dotted in _imported(node, package):
                imports.add(dotted)
                bound[name].add(name if dotted.startswith(f"{name}.") else dotted)
    imports.update(f"{owner}.{attribute}" for name, attribute in attributes for owner in bound[name])
    return Analysis(fingerprint, sorted(imports), lazy)


def _imports_by_name(tree: ast.Module) -> bool:
    return any(isinstance(node, ast.Call) and _BY_NAME.match(ast.unparse(node)) for node in ast.walk(tree))


def _lazy(tree: ast.Module, package: str) -> dict[str, str]:
    nodes = list(ast.walk(tree))
    if not any(isinstance(node, ast.FunctionDef) and node.name == "__getattr__" for node in nodes):
        return {}
    origins = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name: dotted for node in origins for name, dotted in _imported(node, package)}


def _flat(tree: object, running: list[ast.AST], is_ours: bool) -> list[Any]:
    """Uses up a tree, breadth first. A node becomes `(kind, field count)`.

    A list becomes `[length]`. The result is the same under Python 3.11 to 3.13.
    `running` gets the imports and attributes outside `if TYPE_CHECKING`.
    """
    items: list[Any] = [tree]
    for at, item in enumerate(items):
        if (kind := type(item)) is list:
            items += item
            items[at] = [len(item)]
        elif isinstance(item, ast.AST):
            fields, names = vars(item), item._fields
            if kind in _NAMING:
                running.append(item)
            elif kind in _DOCUMENTED:
                docstring = (
                    [] if is_ours else [each.value for each in fields["body"][:1] if _is_constant(each)]
                )
                fields["body"] = [*docstring, *(each for each in fields["body"] if not _is_inert(each))]
                if not fields.get("type_params"):  # Python 3.11 has no such field.
                    names = tuple(name for name in names if name != "type_params")
            elif kind is ast.If and _is_for_checkers(fields["test"]):
                fields["body"] = _flat(fields["body"], [], is_ours)
            elif kind is ast.JoinedStr:  # Some Pythons put empty strings between the parts.
                fields["values"] = [part for part in fields["values"] if vars(part).get("value") != ""]
            items += map(fields.get, names)
            items[at] = (kind.__name__, len(names))
    return items


def _is_for_checkers(test: ast.expr) -> bool:
    is_name = isinstance(test, ast.Name | ast.Attribute)
    return is_name and ast.unparse(test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING")


def _is_inert(statement: ast.stmt) -> bool:
    return _is_constant(statement) or isinstance(statement, ast.Pass)


def _is_constant(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _imported(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, str]]:
    """The name that each alias binds, and the dotted name that it asks for."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.asname or alias.name.partition(".")[0], alias.name
    elif node.level <= len(package.split(".") if package else ()):
        module = resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            yield alias.asname or alias.name, f"{module}.{alias.name}"
