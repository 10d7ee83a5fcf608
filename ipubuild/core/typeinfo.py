"""What the codec and the engine need to know of annotations and classes.

Keying a stage uses this module, so it imports neither numpy nor attrs.
"""

import dataclasses
import re
import sys
import types
import typing
from collections import abc, deque
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

TAG = "_type"
SCALARS = (bool, int, float, str, bytes, type(None))
SEQUENCES = (list, tuple, deque, abc.Sequence, abc.MutableSequence)
SETS = (set, frozenset, abc.Set, abc.MutableSet)
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_UNSET = object()


def numpy_class(name: str, module: str = "numpy") -> Any:
    """numpy is optional. Until it is imported no value has its classes, so this is (), which matches none."""
    return getattr(sys.modules.get(module), name, ())


class Field(NamedTuple):
    name: str
    parameter: str | None  # What the constructor calls it, if it takes it.
    annotation: Any
    is_compared: bool
    is_converted: bool


class Shape:
    """An annotation taken apart. It sees through aliases and `| None`. Get one from `shape_of`."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.bare = _unwrapped(annotation)
        self.origin: Any = typing.get_origin(self.bare) or self.bare
        self.arguments = typing.get_args(self.bare)
        is_union = self.origin in (typing.Union, types.UnionType)
        self.members = tuple(map(shape_of, self.arguments)) if is_union else ()
        self.has_fields = has_fields(self.origin)
        self.is_mapping = isinstance(self.origin, type) and issubclass(self.origin, abc.Mapping)
        self.is_collection = self.origin in SEQUENCES or self.origin in SETS

    @cached_property
    def hints(self) -> "dict[str, Shape]":
        """The shapes of the fields of an attrs class, a dataclass, a NamedTuple or a TypedDict."""
        if not (self.has_fields or is_named_tuple(self.origin) or typing.is_typeddict(self.origin)):
            return {}
        fields = fields_of(self.origin) if self.has_fields else ()
        hints = {field.name: field.annotation or Any for field in fields}
        try:
            hints |= typing.get_type_hints(self.origin)
        except NameError:
            hints = {name: Any if isinstance(hint, str) else hint for name, hint in hints.items()}
        filled: dict[Any, Any] = {}
        for generic in (*getattr(self.origin, "__orig_bases__", ()), self.bare):
            variables = getattr(typing.get_origin(generic), "__parameters__", ())
            filled.update(zip(variables, typing.get_args(generic), strict=False))
        return {name: shape_of(_filled_in(hint, filled)) for name, hint in hints.items()}

    @cached_property
    def key(self) -> "Shape":
        return shape_of(self.arguments[0]) if self.is_mapping and self.arguments else ANY

    @cached_property
    def item(self) -> "Shape":
        """The shape of each value of a mapping, or of each item of a collection."""
        if self.is_mapping and len(self.arguments) == 2:
            return shape_of(self.arguments[1])
        return shape_of(self.arguments[0]) if self.is_collection and self.arguments else ANY

    @cached_property
    def positions(self) -> "list[Shape] | None":
        """The shapes of the items of a tuple, if its length is fixed."""
        if is_named_tuple(self.origin):
            return [self.hints.get(name, ANY) for name in self.origin._fields]
        is_fixed = self.origin is tuple and self.arguments and ... not in self.arguments
        return list(map(shape_of, self.arguments)) if is_fixed else None

    def entry(self, name: Any) -> "Shape":
        return self.hints.get(name, self.item)


@cache
def shape_of(annotation: Any) -> Shape:
    return Shape(annotation)


def _unwrapped(annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Annotated, typing.Final):
        return _unwrapped(arguments[0])
    if origin in (typing.Union, types.UnionType) and len(arguments) == 2 and type(None) in arguments:
        return _unwrapped(next(each for each in arguments if each is not type(None)))
    if isinstance(annotation, typing.NewType):
        return _unwrapped(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        return _unwrapped(annotation.__value__)
    return Any if isinstance(annotation, TypeVar) else annotation


def _filled_in(hint: Any, filled: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return filled.get(hint, Any)
    variables = getattr(hint, "__parameters__", ()) if typing.get_origin(hint) else ()
    return hint[tuple(filled.get(each, Any) for each in variables)] if variables else hint


def has_fields(kind: Any) -> bool:
    return isinstance(kind, type) and (hasattr(kind, "__attrs_attrs__") or dataclasses.is_dataclass(kind))


def is_named_tuple(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


@cache
def fields_of(kind: Any) -> tuple[Field, ...]:
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(
            Field(each.name, each.alias if each.init else None, each.type, each.eq, bool(each.converter))
            for each in kind.__attrs_attrs__
        )
    return tuple(
        Field(each.name, each.name if each.init else None, each.type, each.compare, False)
        for each in dataclasses.fields(kind)
    )


@cache
def passes_for_its_base(kind: Any) -> bool:
    """Whether a base class takes the very same fields, so that only a tag can tell the two apart."""
    bases = [base for base in kind.__mro__[1:] if has_fields(base)]
    return any(_taken(base) == _taken(kind) for base in bases)


def _taken(kind: Any) -> set[str]:
    return {field.name for field in fields_of(kind) if field.parameter}


def classes_of(shape: Shape) -> dict[str, type]:
    """The classes with fields that an annotation admits, by name, among those that are imported."""
    latest: dict[str, type] = {}
    pending = [member.origin for member in shape.members or [shape] if member.has_fields]
    for kind in pending:
        # With slots, a decorator replaces the class that it is given, and the original lingers before it.
        latest[full_name(kind)] = kind
        pending += {full_name(each): each for each in kind.__subclasses__() if not _lingers(each)}.values()
    found: dict[str, type] = {}
    for kind in latest.values():
        if found.setdefault(kind.__name__, kind) is not kind:
            raise ValueError(f"{shape.bare} has two classes named {kind.__name__}")
    return found


def _lingers(kind: type) -> bool:
    return loaded_class(full_name(kind)) not in (None, kind)


def full_name(kind: Any) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def loaded_class(name: str) -> Any:
    """The class with this full name, or None if its module is not imported. This never imports one."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def attributes_of(value: Any) -> list[str]:
    """The names of what an object holds besides its content, less the caches that it can fill again."""
    if isinstance(value, deque) and value.maxlen is not None:
        return ["maxlen"]
    names = [name for name in getattr(value, "__dict__", ()) if not name.startswith("__")]
    return [name for name in names if not isinstance(getattr(type(value), name, None), cached_property)]


def not_rebuilt(instance: Any) -> list[str]:
    """The attributes that would differ if the instance were made again from its constructor's fields."""
    kind: Any = type(instance)
    fields = fields_of(kind)
    extras = attributes_of(instance) if hasattr(instance, "__dict__") else []
    if _only_assigns(kind) and len(extras) <= len(fields):
        return []
    try:
        again = kind(**{each.parameter: getattr(instance, each.name) for each in fields if each.parameter})
    except Exception:  # Whoever asks for this class will meet the same error.
        return []
    ignored = {field.name for field in fields if not field.is_compared and not field.parameter}
    names = [
        name for name in dict.fromkeys([*(each.name for each in fields), *extras]) if name not in ignored
    ]
    return [name for name in names if _differ(getattr(instance, name, _UNSET), getattr(again, name, _UNSET))]


@cache
def _only_assigns(kind: Any) -> bool:
    is_decorated = "__attrs_attrs__" in vars(kind) or "__dataclass_fields__" in vars(kind)
    has_hook = hasattr(kind, "__attrs_post_init__") or hasattr(kind, "__post_init__")
    source = getattr(getattr(kind.__init__, "__code__", None), "co_filename", "")
    are_plain = all(field.parameter and not field.is_converted for field in fields_of(kind))
    return is_decorated and source.startswith("<") and are_plain and not has_hook


def _differ(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is not other
    if isinstance(one, dict):
        return one.keys() != other.keys() or any(_differ(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) != len(other) or any(map(_differ, one, other))
    if isinstance(one, float):
        return repr(one) != repr(other)
    if hasattr(one, "__array_interface__"):
        return (one.dtype, one.shape, one.tobytes()) != (other.dtype, other.shape, other.tobytes())
    if has_fields(type(one)):
        names = [field.name for field in fields_of(one.__class__) if field.is_compared]
        return any(_differ(getattr(one, name, _UNSET), getattr(other, name, _UNSET)) for name in names)
    # Objects that have no equality of their own, such as locks, are made anew each time.
    return any("__eq__" in vars(kind) for kind in type(one).__mro__[:-1]) and bool(one != other)


def base_value(value: Any) -> Any:
    """A scalar as its built-in type, whatever methods its subclass overrides."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        return bytes(memoryview(value))
    return int.__int__(value) if isinstance(value, int) else float.__float__(value)


def check_text(text: str) -> None:
    if not text.isascii() and _SURROGATE_PAIR.search(text):
        raise ValueError(f"JSON would join the two surrogates in {text!a:.60} into one character")


ANY = shape_of(Any)
