"""Typed access to a table that a user wrote. Every complaint names the file and the key."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.files import TOO_DEEP, check_depth, read_file

T = TypeVar("T")
D = TypeVar("D")

MAX_JSON_BYTES = 64 * 2**20
KINDS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "a table",
}


@dataclass(frozen=True)
class Table:
    entries: dict[str, Any]
    file: str
    path: str = ""

    def fault(self, key: str, complaint: str) -> BuildError:
        return BuildError(f"{self.file}: {self.path}{key} {complaint}")

    def only(self, *known: str) -> "Table":
        for key in self.entries:
            if key not in known:
                hint = suggestion(key.lower(), known)
                raise BuildError(f"{self.file}: unknown key {self.path + key!r}. {hint}")
        return self

    def get(self, key: str, kind: type[T], default: D) -> T | D:
        value = self.entries.get(key)
        return default if value is None else self._checked(key, value, kind)

    def require(self, key: str, kind: type[T]) -> T:
        if key not in self.entries:
            raise self.fault(key, f"is missing; it must be {KINDS[kind]}")
        return self._checked(key, self.entries[key], kind)

    def several(self, key: str, kind: type[T], default: Iterable[T]) -> list[T]:
        """A list, for which a lone value may stand."""
        value = self.entries.get(key)
        if value is None:
            return list(default)
        return [self._checked(key, item, kind) for item in (value if isinstance(value, list) else [value])]

    def within(self, key: str, default: int, least: int, most: int) -> int:
        value = self.get(key, int, default)
        if not least <= value <= most:
            raise self.fault(key, f"is {value}; it must be from {least} to {most}")
        return value

    def table(self, key: str) -> "Table":
        entries: dict[str, Any] | None = self.get(key, dict, None)
        return Table(entries or {}, self.file, f"{self.path}{key}.")

    def _checked(self, key: str, value: Any, kind: type[T]) -> T:
        typed: object = float(value) if kind is float and type(value) is int and abs(value) < 2**63 else value
        if not isinstance(typed, kind) or (kind is int and isinstance(typed, bool)):
            raise self.fault(key, f"must be {KINDS[kind]}, not {value!r:.60}")
        return typed


def read_json(file: Path, shown: str, *, strict: bool = False, may_be_pipe: bool = False) -> Table:
    try:
        if file.stat().st_size > MAX_JSON_BYTES:
            raise BuildError(f"{shown} is larger than the limit of {MAX_JSON_BYTES // 2**20} MiB")
        entries = parse_json(read_file(file, may_be_pipe=may_be_pipe), shown, strict=strict)
    except OSError as error:
        raise BuildError(f"{shown} cannot be read: {error.strerror}") from None
    if not isinstance(entries, dict):
        raise BuildError(f"{shown} must hold a JSON object")
    return Table(entries, shown)


def parse_json(content: bytes, shown: str, *, strict: bool = False) -> Any:
    """`strict` is for files that people edit: it refuses a repeated key, whose first value would be lost."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise BuildError(f"{shown} has the key {key!r} twice in one object; merge them or remove one")
        return dict(pairs)

    try:
        document = json.loads(content, object_pairs_hook=unique if strict else None)
    except ValueError as error:
        raise BuildError(f"{shown} is not valid JSON: {error}") from None
    except RecursionError:
        raise BuildError(f"{shown} {TOO_DEEP}") from None
    check_depth(document, shown)
    return document
