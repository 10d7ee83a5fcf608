"""Turns plain data into a value of the annotated type, and refuses what would have to be bent to fit."""

import json
import typing
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, MutableSequence, MutableSet, Sequence, Set
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, overload

import attrs
import cattrs
from cattrs.cols import list_structure_factory, mapping_structure_factory
from cattrs.errors import CattrsError, IterableValidationError, IterableValidationNote
from cattrs.gen import make_dict_structure_fn

from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.typeinfo import (
    SCALARS,
    TAG,
    Shape,
    classes_of,
    fields_of,
    has_fields,
    numpy_class,
    shape_of,
)

T = TypeVar("T")
Reader = Callable[[Any, Any], Any]
CONCRETE: dict[Any, type] = {Sequence: tuple, MutableSequence: list, Set: frozenset, MutableSet: set}
_FAULTS = (CattrsError, ValueError, TypeError, LookupError, AttributeError, OverflowError)


@overload
def structure(plain: Any, annotation: type[T], where: str = "") -> T: ...
@overload
def structure(plain: Any, annotation: Any, where: str = "") -> Any: ...
def structure(plain: Any, annotation: Any, where: str = "") -> Any:
    try:
        return _converter.structure(plain, annotation)
    except _FAULTS as error:
        faults = cattrs.transform_error(error, where or "$", _describe)
        raise BuildError("; ".join(faults)) from None
    except RecursionError:
        raise BuildError(f"{where or 'The data'} is circular, or nested too deeply.") from None


def _describe(error: BaseException, annotation: Any) -> str:
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        name = min(map(str, error.extra_fields))
        return f"unknown field {name!r}. {suggestion(name, shape_of(error.cl).hints)}"
    return "required field missing" if isinstance(error, KeyError) else str(error)


def _scalar(accepted: tuple[type, ...], value: Any, kind: type) -> Any:
    """cattrs would call `kind(value)` unchecked, and so take "no" for True and 1.5 for 1."""
    if type(value) is kind:
        return value
    if type(value) not in accepted:
        raise ValueError(f"expected {kind.__name__}, not {value!r}")
    if float in accepted and type(value) is int and float(value) != value:
        raise ValueError(f"no float is exactly {value}")
    return kind(value)


def member_for(value: Any, union: Shape) -> Shape | None:
    """The member of a union that a value other than an instance with fields belongs to."""
    value = value.item() if isinstance(value, numpy_class("generic")) else value
    kind = type(value)
    for member in union.members:
        if member.origin is kind or (member.origin in (tuple, frozenset, set) and kind is list):
            return member
        if member.origin is typing.Literal and kind in SCALARS and value in member.arguments:
            return member
    wanted = float if kind is int else None
    return next((member for member in union.members if member.origin is wanted), None)


def class_named(name: Any, shape: Shape) -> type:
    classes = classes_of(shape)
    if not isinstance(name, str) or name not in classes:
        raise ValueError(f"unknown {TAG} {name!r}. Is its module imported? {suggestion(str(name), classes)}")
    return classes[name]


def _is_choice(annotation: Any) -> bool:
    """Whether a value's own class is needed to make sense of it: a union, or a class with fields."""
    return has_fields(annotation) or (
        shape_of(annotation).bare == annotation and bool(shape_of(annotation).members)
    )


def _choice_reader(annotation: Any) -> Reader:
    shape = shape_of(annotation)
    classes = tuple(member.origin for member in shape.members or [shape] if member.has_fields)
    is_tagged = bool(classes) and not (shape.has_fields and TAG in shape.hints)
    readers: dict[str | None, Reader] = {}

    def read(plain: Any, _: Any) -> Any:
        if not isinstance(plain, dict) and isinstance(plain, classes):
            return plain
        name = plain.get(TAG) if is_tagged and isinstance(plain, dict) else None
        if name is None and shape.members and (member := member_for(plain, shape)):
            return _converter.structure(plain, member.annotation)
        if not isinstance(plain, Mapping) or (name is None and shape.members):
            raise ValueError(f"expected {annotation}, not {plain!r}")
        if name not in readers:
            kind = annotation if name is None else class_named(name, shape)
            readers[name] = _fields_reader(kind)
        fields = plain if name is None else {field: item for field, item in plain.items() if field != TAG}
        return readers[name](fields, None)

    return read


def _fields_reader(kind: Any) -> Reader:
    if hasattr(kind, "__attrs_attrs__") and any(isinstance(each.annotation, str) for each in fields_of(kind)):
        attrs.resolve_types(kind)
    return make_dict_structure_fn(kind, _converter)


def _is_items(annotation: Any) -> bool:
    shape = shape_of(annotation)
    return shape.bare == annotation and (shape.is_collection or shape.positions is not None)


def _items_reader(annotation: Any) -> Reader:
    """cattrs would take any iterable, and so split a string into letters and keep only a dict's keys."""
    shape = shape_of(annotation)
    as_list = list[shape.item.annotation]  # type: ignore[name-defined]
    read_list = list_structure_factory(as_list, _converter)
    hooks = [
        (_converter.get_structure_hook(each.annotation), each.annotation) for each in shape.positions or ()
    ]
    make = maker(shape)

    def read(plain: Any, _: Any) -> Any:
        if type(plain) is not list and (isinstance(plain, str) or (isinstance(plain, Mapping) and plain)):
            raise ValueError(f"expected a list, not {plain!r:.60}")
        if shape.positions is None:
            return make(read_list(plain, as_list))
        if len(plain) != len(hooks):
            raise ValueError(f"expected {len(hooks)} items, not {len(plain)}")
        items: list[Any] = []
        try:
            for item, (hook, kind) in zip(plain, hooks, strict=True):
                items.append(hook(item, kind))
        except _FAULTS as error:
            error.add_note(IterableValidationNote("", len(items), kind))
            raise IterableValidationError("", [error], annotation) from None
        return make(items)

    return read


def maker(shape: Shape) -> Callable[[list[Any]], Any]:
    """What makes a collection of this shape from a list of its items."""
    make: Callable[[list[Any]], Any] = CONCRETE.get(shape.origin, shape.origin)
    return getattr(make, "_make", make)


def plain_key(text: Any, shape: Shape) -> Any:
    """JSON makes text of every key. This undoes that, if the annotation has no use for the text."""
    if type(text) is not str or shape.origin in (str, Any):
        return text
    with suppress(*_FAULTS):
        _converter.structure(text, shape.annotation)
        return text
    with suppress(*_FAULTS):
        if json.dumps(parsed := json.loads(text)) == text and not isinstance(parsed, str | list | dict):
            _converter.structure(parsed, shape.annotation)
            return parsed
    return text


def _has_other_keys(annotation: Any) -> bool:
    shape = shape_of(annotation)
    return shape.bare == annotation and shape.key.origin not in (str, Any) and shape.origin is not defaultdict


def _keys_reader(annotation: Any) -> Reader:
    shape = shape_of(annotation)
    kind = shape.origin if issubclass(shape.origin, dict) else dict
    counts: dict[str, Any] = {"val_type": int} if kind is Counter else {}
    read_entries: Reader = mapping_structure_factory(annotation, _converter, kind, **counts)

    def read(plain: Any, _: Any) -> Any:
        if not isinstance(plain, Mapping):
            raise ValueError(f"expected a dict, not {plain!r:.60}")
        entries = read_entries({plain_key(key, shape.key): item for key, item in plain.items()}, annotation)
        if len(entries) != len(plain):
            raise ValueError(f"two of its keys are the same {shape.key.bare}")
        return entries

    return read


def _is_array(annotation: Any) -> bool:
    origin = typing.get_origin(annotation) or annotation
    return origin is numpy_class("ndarray") or origin is numpy_class("NDArray", "numpy.typing")


def _array(array: Any, _: Any) -> Any:
    return _scalar((), array, numpy_class("ndarray"))


_converter = cattrs.Converter(forbid_extra_keys=True)
for _kind in SCALARS:
    _converter.register_structure_hook(_kind, partial(_scalar, (int, float) if _kind is float else (_kind,)))
_converter.register_structure_hook_func(_is_array, _array)
_converter.register_structure_hook_factory(_is_items, _items_reader)
_converter.register_structure_hook_factory(_has_other_keys, _keys_reader)
_converter.register_structure_hook_factory(_is_choice, _choice_reader)
