"""Reads a protocol buffer's fields with no schema, and without copying their values."""

from collections import defaultdict
from typing import Any

_VARINT, _SIZED = 0, 2  # Wire types.
_FIXED = {1: 8, 5: 4}  # The bytes of the others.


def fields(message: bytes | memoryview) -> defaultdict[int, list[Any]]:
    """Each field's values: integers, or slices of `message`. Damage raises a ValueError or a LookupError."""
    at, found = 0, defaultdict[int, list[Any]](list)
    while at < len(message):
        tag, at = _varint(message, at)
        field, wire = divmod(tag, 8)
        if wire == _VARINT:
            value, at = _varint(message, at)
            found[field].append(value)
            continue
        size, at = _varint(message, at) if wire == _SIZED else (_FIXED[wire], at)
        if at + size > len(message):
            raise ValueError("it is cut short")
        found[field].append(message[at : at + size])
        at += size
    return found


def _varint(message: bytes | memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number is cut short")
