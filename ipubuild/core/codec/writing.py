"""Turns a value into plain data, and plain data into bytes.

The value decides what is written, so a wrong annotation drops nothing. The annotation decides only which
numbers become floats, which instances are tagged with their class, and which keys need not be strings.
"""

import json
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Any

from ipubuild.core import typeinfo
from ipubuild.core.codec.reading import member_for, plain_key
from ipubuild.core.errors import BuildError
from ipubuild.core.typeinfo import ANY, SCALARS, SETS, TAG, Shape, numpy_class, shape_of

ALIGNMENT = 16
_UNCHANGED = frozenset({bool, int, float, bytes, type(None)})


def unstructure(value: Any, annotation: Any = None, where: str = "") -> Any:
    """The value as dicts, lists and scalars. Arrays and bytes stay as they are."""
    try:
        return _write(value, ANY if annotation is None else shape_of(annotation))
    except ValueError as error:
        steps = "".join(reversed(getattr(error, "__notes__", [])))
        raise BuildError(f"{where or '$'}{steps}: {error}.") from None
    except RecursionError:
        raise BuildError(f"Cannot encode {where or '$'}: it is circular, or nested too deeply.") from None


def pack(plain: Any, *, is_escaped: bool = False) -> bytes:
    payload: list[bytes | memoryview] = []
    size = 0

    def place(leaf: Any) -> dict[str, Any]:
        if isinstance(leaf, bytes):
            return locate(leaf, {"_bytes": len(leaf)})
        little = leaf.dtype.newbyteorder("<")
        data = leaf.astype(little, copy=False).ravel().view("u1").data
        return locate(data, {"_array": little.str, "shape": leaf.shape})

    def locate(data: bytes | memoryview, header: dict[str, Any]) -> dict[str, Any]:
        nonlocal size
        at, padding = size, bytes(-len(data) % ALIGNMENT)
        payload.extend((data, padding))
        size += len(data) + len(padding)
        return header | {"_at": at}

    text = json.dumps(plain, sort_keys=True, separators=(",", ":"), default=place).encode()
    if not payload:
        return text
    if not is_escaped and text.count(b'"_at":') > len(payload) // 2:
        return pack(_escaped(plain), is_escaped=True)
    return b"".join([text, bytes(ALIGNMENT - len(text) % ALIGNMENT), *payload])


def _escaped(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {key: [_escaped(item)] if key == "_at" else _escaped(item) for key, item in plain.items()}
    return [_escaped(item) for item in plain] if isinstance(plain, list) else plain


def check_builtin(value: Any, shape: Shape) -> None:
    """Refuses an instance of a subclass of a built-in type if it holds more than its content."""
    kind = type(value)
    is_wanted = shape.origin is Any or shape.origin is kind
    if is_wanted and isinstance(value, OrderedDict) and list(value) != sorted(value, key=_in_order):
        raise ValueError("dicts are stored sorted, so an OrderedDict would lose its order. Use pairs")
    is_builtin = isinstance(value, str | bytes | int | float | list | tuple | dict | set | frozenset | deque)
    if is_wanted and is_builtin and not isinstance(value, Enum) and (names := typeinfo.attributes_of(value)):
        raise ValueError(f"this {kind.__name__} would lose its attribute {names[0]!r}. Use an attrs class")


def _in_order(key: Any) -> Any:
    return (0, key) if isinstance(key, int | float) else (1, str(key))


def _write(value: Any, shape: Shape) -> Any:
    """A ValueError gathers the steps to the fault in its notes, innermost first."""
    kind: Any = type(value)
    if shape.members and not shape_of(kind).has_fields:
        return _write_member(value, shape)
    if shape.origin is float and kind is not float:
        value = _as_float(value)
        kind = type(value)
    if kind in _UNCHANGED:
        return value
    if kind is str:
        if not value.isascii():
            typeinfo.check_text(value)
        return value
    if kind is list or kind is tuple:
        return _write_items(value, shape)
    if kind is dict:
        return _write_entries(value, shape)
    if (kind is shape.origin and shape.has_fields) or shape_of(kind).has_fields:
        return _write_instance(value, shape)
    if isinstance(value, (numpy_class("ndarray"), numpy_class("generic"))):
        return _write_numpy(value, shape)
    return _write_other(value, shape)


def _as_float(value: Any) -> Any:
    """A number as a float, if that is the same number. Anything else stays as it is."""
    is_numpy = isinstance(value, numpy_class("generic")) or type(value) is numpy_class("ndarray")
    if is_numpy and (value.ndim or value.dtype.kind not in "biuf"):
        return value
    number = value.item() if is_numpy else value
    if isinstance(number, float):
        return typeinfo.base_value(number)
    with suppress(OverflowError):
        if isinstance(number, int | Decimal | Fraction) and (converted := float(number)) == number:
            return converted
    return value


def _write_numpy(value: Any, shape: Shape) -> Any:
    if isinstance(value, numpy_class("generic")):
        if value.dtype.kind in "biufSU" and type(value.item()) in SCALARS:
            return _write(value.item(), ANY)
        raise ValueError(f"a numpy {value.dtype} is no number that JSON can hold")
    if type(value) not in (numpy_class("ndarray"), numpy_class("memmap")):
        raise ValueError(
            f"a {type(value).__name__} would become a plain array. Use np.asarray if that will do"
        )
    if shape.is_collection and value.ndim:
        return _write_items(list(value), shape)
    if value.dtype.kind not in "biuf" or value.dtype.isbuiltin == 2:
        raise ValueError(f"Cannot encode an array of {value.dtype}. Use numeric arrays")
    return value


def _write_other(value: Any, shape: Shape) -> Any:
    if isinstance(value, Enum):
        return _write(value.value, ANY)
    if isinstance(value, Path):
        return _write(str(value), ANY)
    check_builtin(value, shape)
    if isinstance(value, str | bytes | int | float):
        return _write(typeinfo.base_value(value), ANY)
    if isinstance(value, Mapping):
        return _write_entries(value, shape)
    if shape.is_collection and isinstance(value, Iterable):
        return _write_items(list(value), shape)
    if isinstance(value, set | frozenset):
        return _write_items(list(value), shape_of(set))
    if isinstance(value, list | tuple | deque):
        return _write_items(list(value), shape if shape.positions else shape_of(value.__class__))
    kind = type(value).__name__
    raise ValueError(f"Cannot encode {kind}. Use attrs classes, JSON types, bytes or numeric arrays")


def _write_member(value: Any, union: Shape) -> Any:
    """A union's members are told apart by their plain form, so each must be read back as itself."""
    member = member_for(value, union) or ANY
    if type(value) is list and member.origin in SETS and any(each.origin is list for each in union.members):
        raise ValueError(f"as {union.bare}, a list would come back as a set")
    plain = _write(value, member)
    is_ambiguous = any(each.has_fields for each in union.members) and isinstance(plain, dict) and TAG in plain
    if is_ambiguous and member.is_mapping:
        raise ValueError(f"its key {TAG!r} would be taken for the name of a class in {union.bare}")
    read_as = member_for(plain, union)
    if read_as and read_as is not member and type(value) not in (*SCALARS, list, tuple, dict):
        raise ValueError(f"as {union.bare}, a {type(value).__name__} would come back as {read_as.bare}")
    return plain


def _write_items(items: Any, shape: Shape) -> list[Any]:
    each, positions = shape.item, shape.positions
    written: list[Any] = []
    try:
        if positions:  # Items that the annotation has no place for are kept all the same.
            for index, item in enumerate(items):
                written.append(_write(item, positions[index] if index < len(positions) else ANY))
        elif each.origin is int and _UNCHANGED.issuperset(map(type, items)):
            written += items
        else:
            for item in items:
                written.append(_write(item, each))
    except ValueError as error:
        error.add_note(f"[{len(written)}]")
        raise
    return sorted(written, key=pack) if shape.origin in SETS else written


def _write_entries(entries: Mapping[Any, Any], shape: Shape) -> dict[Any, Any]:
    written = {}
    are_texts = True
    for key, item in entries.items():
        try:
            name = key if type(key) is str and key.isascii() else _write_key(key, shape.key)
            if name in written:
                raise ValueError(f"another key is also written as {name!r}")
            written[name] = _write(item, shape.entry(key))
        except ValueError as error:
            error.add_note(f"[{key!r:.60}]")
            raise
        are_texts = are_texts and type(name) is str
    if are_texts:
        return written
    try:
        return {name: written[name] for name in sorted(written)}
    except TypeError:
        raise ValueError("its keys are of types that cannot be sorted together") from None


def _write_key(key: Any, shape: Shape) -> Any:
    plain = _write(key, shape)
    if type(plain) is str:
        return plain
    if type(plain) not in (bool, int, float, type(None)):
        raise ValueError(f"a {type(key).__name__} cannot be a key. Use strings, or a list of pairs")
    if repr(plain_key(json.dumps(plain), shape)) != repr(plain):
        example = f"dict[{type(key).__name__}, ...]"
        raise ValueError(f"the key would become a string. Use strings, or annotate the dict as {example}")
    return plain


def needs_tag(kind: Any, shape: Shape) -> bool:
    """Whether an instance's fields alone would let it be taken for one of another class."""
    if kind is shape.origin:  # A reader may ask for its base.
        return typeinfo.passes_for_its_base(kind)
    is_choice = bool(shape.members) or (shape.has_fields and bool(shape.origin.__subclasses__()))
    return is_choice or (not shape.is_mapping and typeinfo.passes_for_its_base(kind))


def _write_instance(instance: Any, shape: Shape) -> dict[str, Any]:
    kind: Any = type(instance)
    if lost := typeinfo.not_rebuilt(instance):
        raise ValueError(f"a {kind.__name__} that is made again from its fields has another {lost[0]!r}")
    hints = (shape if kind is shape.origin else shape_of(kind)).hints
    written = {}
    for field in typeinfo.fields_of(kind):
        try:
            if field.parameter:
                written[field.name] = _write(getattr(instance, field.name), hints[field.name])
        except ValueError as error:
            error.add_note(f".{field.name}")
            raise
    if needs_tag(kind, shape):
        if TAG in written:
            raise ValueError(f"{kind.__name__} has a field {TAG!r}, where the name of its class must go")
        written[TAG] = kind.__name__
    return written
