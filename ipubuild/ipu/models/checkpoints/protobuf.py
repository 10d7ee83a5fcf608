"""Reads a protocol buffer's fields with no schema, and without copying their values."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_VARINT, _SIZED = 0, 2  # Wire types.
_FIXED = {1: 8, 5: 4}  # The bytes of the others.


def fields(data: bytes | memoryview, message: slice = slice(None)) -> defaultdict[int, list[Any]]:
    """Each field's values: integers, or parts of `data`. Damage raises a ValueError or a LookupError."""
    found = defaultdict[int, list[Any]](list)
    for field, value, _ in entries(data, message):
        found[field].append(data[value] if isinstance(value, slice) else value)
    return found


def entries(data: bytes | memoryview, message: slice = slice(None)) -> Iterator[tuple[int, Any, slice]]:
    """Yields each field's number, its integer or where its value lies, and where all its encoding lies."""
    at, end, _ = message.indices(len(data))
    while (start := at) < end:
        tag, at = _varint(data, at)
        field, wire = divmod(tag, 8)
        number, at = _varint(data, at) if wire in (_VARINT, _SIZED) else (_FIXED[wire], at)
        value = number if wire == _VARINT else slice(at, at := at + number)
        if at > end:
            raise ValueError("it is cut short")
        yield field, value, slice(start, at)


def encoded(field: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _as_varint(8 * field + _VARINT) + _as_varint(value)
    return _as_varint(8 * field + _SIZED) + _as_varint(len(value)) + value


def _varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count in range(10):
        value |= ((byte := data[at + count]) & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number is too long")


def _as_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _as_varint(value >> 7)
