"""The one codec, for artifacts, recipes and options.

An encoding is JSON with sorted keys. If the value holds arrays or bytes, a NUL follows, and then their raw
little-endian content, each aligned to 16 bytes. Dicts are sorted by key, sets are sorted, and a member of a
union of attrs classes carries its class's name as "_type". Decoded arrays are read-only views of the data.
"""

import json
import math
import types
import typing
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, overload

import attrs
import cattrs
import numpy as np
import numpy.typing
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn

from ipubuild.errors import BuildError, suggestion

T = TypeVar("T")
ALIGNMENT = 16
TAG = "_type"
_SCALARS = (bool, int, float, str, bytes, type(None))


def encode(value: Any, annotation: Any = None) -> bytes:
    payload: list[bytes] = []
    size = 0

    def place(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            return leaf.item()
        if isinstance(leaf, bytes):
            return locate(leaf, {"_bytes": len(leaf)})
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" and leaf.dtype.isbuiltin != 2:
            little = leaf.dtype.newbyteorder("<")
            data = leaf.astype(little, copy=False).tobytes()
            return locate(data, {"_array": little.str, "shape": leaf.shape})
        kind = f"an array of {leaf.dtype}" if isinstance(leaf, np.ndarray) else type(leaf).__name__
        raise BuildError(f"Cannot encode {kind}. Use attrs classes, JSON types, bytes or numeric arrays.")

    def locate(data: bytes, header: dict[str, Any]) -> dict[str, Any]:
        nonlocal size
        at, padding = size, bytes(-len(data) % ALIGNMENT)
        payload.extend((data, padding))
        size += len(data) + len(padding)
        return header | {"_at": at}

    plain = unstructure(value, annotation)
    text = json.dumps(plain, sort_keys=True, separators=(",", ":"), default=place).encode()
    return b"".join([text, bytes(ALIGNMENT - len(text) % ALIGNMENT), *payload]) if payload else text


@overload
def decode(data: bytes, annotation: type[T], where: str = "") -> T: ...
@overload
def decode(data: bytes, annotation: Any, where: str = "") -> Any: ...
def decode(data: bytes, annotation: Any, where: str = "") -> Any:
    end = data.find(b"\0")
    start = end + ALIGNMENT - end % ALIGNMENT

    def fetch(header: dict[str, Any]) -> Any:
        if "_at" not in header:
            return header
        at = start + header["_at"]
        if "_bytes" in header:
            return data[at : at + header["_bytes"]]
        return np.frombuffer(data, header["_array"], math.prod(header["shape"]), at).reshape(header["shape"])

    try:
        plain = json.loads(data) if end < 0 else json.loads(data[:end], object_hook=fetch)
    except ValueError as error:
        raise BuildError(f"{where or 'The data'} is not valid: {error}") from None
    return structure(plain, annotation, where)


def unstructure(value: Any, annotation: Any = None) -> Any:
    """The value as dicts, lists and scalars. Arrays and bytes stay as they are."""
    return _converter.unstructure(value, annotation)


@overload
def structure(plain: Any, annotation: type[T], where: str = "") -> T: ...
@overload
def structure(plain: Any, annotation: Any, where: str = "") -> Any: ...
def structure(plain: Any, annotation: Any, where: str = "") -> Any:
    try:
        return _converter.structure(plain, annotation)
    except (cattrs.errors.CattrsError, ValueError, TypeError) as error:
        faults = cattrs.transform_error(error, where or "$", _describe)
        raise BuildError("; ".join(faults)) from None


def _describe(error: BaseException, annotation: Any) -> str:
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        name = min(error.extra_fields)
        return f"unknown field {name!r}. {suggestion(name, attrs.fields_dict(error.cl))}"
    return "required field missing" if isinstance(error, KeyError) else str(error)


def _scalar(accepted: tuple[type, ...], value: Any, kind: type) -> Any:
    """cattrs would call `kind(value)` unchecked, and so take "no" for True and 1.5 for 1."""
    if type(value) not in accepted:
        raise ValueError(f"expected {kind.__name__}, not {value!r}")
    return value if kind is type(value) else kind(value)


def _members(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else ()


def _is_base(annotation: Any) -> bool:
    return isinstance(annotation, type) and attrs.has(annotation) and bool(annotation.__subclasses__())


def _is_choice(annotation: Any) -> bool:
    """Whether a value's own class is needed to make sense of it: a union, or a class with subclasses."""
    members = _members(annotation)
    is_optional = len(members) == 2 and type(None) in members
    return (bool(members) and not is_optional) or _is_base(annotation)


def _classes(annotation: Any) -> dict[str, type]:
    found: dict[str, type] = {}
    pending = [member for member in _members(annotation) or [annotation] if attrs.has(member)]
    while pending:
        member = pending.pop()
        # With slots, attrs replaces the class that it is given, and the original lingers as a subclass.
        if "__attrs_attrs__" in vars(member):
            if found.setdefault(member.__name__, member) is not member:
                raise BuildError(f"{annotation} has two classes named {member.__name__}.")
            pending += member.__subclasses__()
    return found


def _choice_writer(annotation: Any) -> Callable[[Any], Any]:
    writers: dict[type, Callable[[Any], Any]] = {}

    def write(value: Any) -> Any:
        kind = type(value)
        if not attrs.has(kind):
            return _converter.unstructure(value, _member_for(value, annotation))
        if kind not in writers:
            writers[kind] = make_dict_unstructure_fn(kind, _converter)
        return writers[kind](value) | ({} if kind is annotation else {TAG: kind.__name__})

    return write


def _choice_reader(annotation: Any) -> Callable[[Any, Any], Any]:
    readers: dict[str, Callable[[Any, Any], Any]] = {}

    def read(plain: Any, _: Any) -> Any:
        if not isinstance(plain, dict) or (TAG not in plain and _members(annotation)):
            return _converter.structure(plain, _member_for(plain, annotation))
        name = plain.get(TAG) or annotation.__name__
        if name not in readers:
            if name not in (classes := _classes(annotation)):
                raise ValueError(f"unknown {TAG} {name!r}. {suggestion(name, classes)}")
            readers[name] = make_dict_structure_fn(classes[name], _converter)
        return readers[name]({field: value for field, value in plain.items() if field != TAG}, None)

    return read


def _member_for(value: Any, annotation: Any) -> Any:
    """The member of a union that a value other than an attrs instance belongs to."""
    value = value.item() if isinstance(value, np.generic) else value
    members = _members(annotation)
    for member in members:
        origin = typing.get_origin(member) or member
        if origin is type(value) or (origin is typing.Literal and value in typing.get_args(member)):
            return member
        if origin in (tuple, frozenset, set) and isinstance(value, list):
            return member
    if float in members and type(value) is int:
        return float
    raise ValueError(f"expected {annotation}, not {value!r}")


def _is_array(annotation: Any) -> bool:
    origin = typing.get_origin(annotation) or annotation
    return origin is np.ndarray or origin is np.typing.NDArray


def _sorted_set(items: Any) -> list[Any]:
    return sorted(items, key=encode)


_converter = cattrs.Converter(
    forbid_extra_keys=True, unstruct_collection_overrides={set: _sorted_set, frozenset: _sorted_set}
)
for _kind in _SCALARS:
    _converter.register_structure_hook(_kind, partial(_scalar, (int, float) if _kind is float else (_kind,)))
_converter.register_unstructure_hook_func(lambda kind: kind is float, float)
_converter.register_unstructure_hook(Path, str)
_converter.register_unstructure_hook_func(_is_array, lambda array: array)
_converter.register_structure_hook_func(_is_array, lambda array, _: _scalar((np.ndarray,), array, np.ndarray))
_converter.register_unstructure_hook_factory(_is_choice, _choice_writer)
_converter.register_structure_hook_factory(_is_choice, _choice_reader)
