"""Keys the values that a dodo.py writes out: JSON, bytes, and instances with their classes."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from ipubuild.core import typeinfo
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.key.content import Given, Resolved
from ipubuild.core.key.labels import child, shown
from ipubuild.core.key.typed import Form, Typed
from ipubuild.core.store.blob import digest_of

_FIELD_COLLECTIONS = (set, frozenset, deque, range)  # Like paths, they may be fields but not arguments.
_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})


class Literals:
    """A literal may hold any other input, which it hands to `resolve`."""

    def __init__(self, manifest: dict[str, str], resolve: Callable[[Any, str], Resolved]) -> None:
        self._manifest, self._resolve = manifest, resolve
        self.is_argument = False
        self.declared = 0  # How many inputs so far were no literals.
        self._instances = 0  # How many instances with fields enclose the value at hand.

    def resolve(self, value: Any, where: str) -> Resolved:
        kind = type(value)
        if kind in _JSON_SCALARS:
            return self._option(value, where)
        if kind is bytes:
            self._manifest[f"input {where}"] = f"#{digest_of(value)} bytes"
            return Given(value)
        if kind is list or kind is tuple:
            if all(type(item) in (str, int, float, bool) for item in value):
                return self._option(list(value), where)
            return self._items(value, where)
        if typeinfo.has_fields(kind) and not isinstance(value, Enum):
            return self._instance(value, where)
        if isinstance(value, Mapping):
            return self._mapping(value, where)
        return self._other(value, where)

    def _option(self, plain: Any, where: str) -> Given:
        with prefixed(f"The input {where} cannot be keyed", ValueError):
            _check_texts(plain if isinstance(plain, list) else [plain])
            self._manifest[f"option {where}"] = shown(plain)
        return Given(plain)

    def _items(self, items: Iterable[Any], where: str) -> list[Resolved]:
        return [self._resolve(item, f"{where}[{index}]") for index, item in enumerate(items)]

    def _mapping(self, value: Mapping[Any, Any], where: str) -> Resolved:
        has_class = self.is_argument and isinstance(value, dict) and type(value) not in (dict, defaultdict)
        are_names = all(type(key) is str or (isinstance(key, str) and not self.is_argument) for key in value)
        if has_class or not are_names:
            keys = value if isinstance(value, OrderedDict) else _ordered(value)
            pairs = [self._items((key, value[key]), f"{where}[{index}]") for index, key in enumerate(keys)]
            return self._typed(value if has_class else {}, "pairs", pairs, where)
        if not value:
            return self._option({}, where)
        with prefixed(f"The input {where} cannot be keyed", ValueError):
            _check_texts(value)
        return {name: self._resolve(value[name], child(where, name)) for name in sorted(value)}

    def _instance(self, value: Any, where: str) -> Resolved:
        restored = [name for name in typeinfo.not_rebuilt(value) if hasattr(value, name)]
        taken = [field.name for field in typeinfo.fields_of(value.__class__) if field.parameter]
        declared = self.declared
        self._instances += 1
        names = sorted({*taken, *restored})
        content = {name: self._resolve(getattr(value, name), child(where, name)) for name in names}
        self._instances -= 1
        as_dict = None
        if not self._instances and declared == self.declared and not restored:
            from ipubuild.core import codec

            # The annotations of its fields shape this form, and the stage's key may lack their code.
            with suppress(BuildError):
                as_dict = codec.unstructure(value, dict)
                self._manifest[f"fields {where}"] = f"#{digest_of(codec.encode(as_dict))}"
        return self._typed(value, "fields", content, where, restored, as_dict)

    def _other(self, value: Any, where: str) -> Resolved:
        if isinstance(value, typeinfo.numpy_class("generic")):
            if value.dtype.kind in "biufSU" and type(value.item()) in typeinfo.SCALARS:
                return self.resolve(value.item(), where)
        elif isinstance(value, Enum):
            return self._typed(value, "scalar", self._resolve(value.value, f"{where}.value"), where)
        elif isinstance(value, bytes) and not self.is_argument:
            return self.resolve(typeinfo.base_value(value), where)
        elif isinstance(value, str | bytes | int | float):
            return self._typed(value, "scalar", self.resolve(typeinfo.base_value(value), where), where)
        elif isinstance(value, Path) and self._instances:
            return self._typed(value, "scalar", self._option(str(value), where), where)
        elif isinstance(value, list | tuple) or (self._instances and isinstance(value, _FIELD_COLLECTIONS)):
            items = _ordered(value) if isinstance(value, set | frozenset) else value
            return self._typed(value, "items", self._items(items, where), where)
        raise unkeyable(value, where)

    def _typed(
        self,
        value: Any,
        form: Form,
        content: Any,
        where: str,
        restored: Sequence[str] = (),
        as_dict: Any = None,
    ) -> Given:
        classes = tuple(map(typeinfo.full_name, type(value).__mro__[:-1]))
        if form != "fields" and not isinstance(value, Enum | Path):
            restored = typeinfo.attributes_of(value)
        self._manifest[f"class {where}"] = " ".join([*classes, *restored])
        return Given(Typed(classes, form, content, tuple(restored), as_dict))


def unkeyable(value: Any, where: str) -> BuildError:
    return BuildError(
        f"The input {where} is a {type(value).__name__}, which cannot be keyed. "
        "Pass JSON, bytes or an attrs instance, or wrap a path in File, Files, Tool or Unkeyed."
    )


def _check_texts(items: Iterable[Any]) -> None:
    for item in items:
        if isinstance(item, str):
            typeinfo.check_text(item)


def _ordered(items: Iterable[Any]) -> list[Any]:
    """In their own order, or else in that of their text."""
    ordered = sorted(items, key=repr)
    with suppress(TypeError):
        return sorted(ordered)
    return ordered
