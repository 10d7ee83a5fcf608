"""Reads the TOML and JSON that users write, and checks its tables. A complaint names the file and key."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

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
# Not `=======`, which may underline a heading in a string.
_CONFLICT_MARKER = re.compile(r"^(?:<{7,}|\|{7,}|>{7,})(?!\S)", re.MULTILINE)


class Table:
    def __init__(self, entries: dict[str, Any], file: str, path: str = "", is_secret: bool = False) -> None:
        """`file` is empty if the caller adds it to errors. If `is_secret`, no wrong value is quoted."""
        self.entries, self.file, self.path, self._is_secret = entries, file, path, is_secret
        self._prefix = file and f"{file}: "

    def where(self, key: str) -> str:
        return f"{self._prefix}{self.path}{key}"

    def fault(self, key: str, complaint: str) -> BuildError:
        return BuildError(f"{self.where(key)} {complaint}")

    def only(self, *known: str) -> "Table":
        for key in self.entries:
            if key not in known:
                hint = suggestion(key.lower(), known)
                raise BuildError(f"{self._prefix}unknown key {self.path + key!r}. {hint}")
        return self

    def get(self, key: str, kind: type[T], default: D) -> T | D:
        value = self.entries.get(key)
        return default if value is None else self._checked(key, value, kind)

    def require(self, key: str, kind: type[T]) -> T:
        if key not in self.entries:
            raise self.fault(key, f"is missing; it must be {KINDS[kind]}")
        return self._checked(key, self.entries[key], kind)

    def several(self, key: str, kind: type[T], default: Iterable[T]) -> list[T]:
        """Returns a list, for which a lone value may stand."""
        value = self.entries.get(key)
        if value is None:
            return list(default)
        return [self._checked(key, item, kind) for item in (value if isinstance(value, list) else [value])]

    def number(self, key: str) -> float:
        """Returns a finite number. A whole one stays whole."""
        if not math.isfinite(self.require(key, float)):
            raise self._wrong(key, "must be a finite number", self.entries[key])
        return cast(float, self.entries[key])

    def text(self, key: str) -> str:
        """Returns a string, for which a whole number may stand. It is empty by default."""
        return str(value) if type(value := self.entries.get(key)) is int else self.get(key, str, "")

    def each(self, kind: type[T]) -> dict[str, T]:
        return {key: self._checked(key, value, kind) for key, value in self.entries.items()}

    def within(self, key: str, default: int, least: int, most: int) -> int:
        value = self.get(key, int, default)
        if not least <= value <= most:
            raise self.fault(key, f"is {value}; it must be from {least} to {most}")
        return value

    def table(self, key: str) -> "Table":
        entries: dict[str, Any] | None = self.get(key, dict, None)
        return Table(entries or {}, self.file, f"{self.path}{key}.", self._is_secret)

    def check_strings(self, key: str, kinds: tuple[type, ...], words: str) -> None:
        """Checks that a value is of one of the `kinds`, which `words` describe, and holds only strings."""
        value: Any = self.entries[key]
        if type(value) not in kinds:
            raise self._wrong(key, f"must be {words}", value)
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str):
                raise self._wrong(key, "must hold only strings", item)

    def check_version(self, version: object, newest: int) -> None:
        if version not in range(1, newest + 1):
            known = f"{'up to ' * (newest > 1)}version {newest}"
            raise self.fault("version", f"is {version!r}, and this ipubuild reads {known}; upgrade it")

    def _checked(self, key: str, value: Any, kind: type[T]) -> T:
        typed: object = float(value) if kind is float and type(value) is int and abs(value) < 2**63 else value
        if not isinstance(typed, kind) or (kind is int and isinstance(typed, bool)):
            raise self._wrong(key, f"must be {KINDS[kind]}", value)
        return typed

    def _wrong(self, key: str, complaint: str, value: object) -> BuildError:
        return self.fault(key, complaint if self._is_secret else f"{complaint}, not {value!r:.60}")


def read_toml(path: Path) -> dict[str, Any]:
    with _reading(str(path)):
        return parse_toml(read_file(path), str(path))


def parse_toml(content: bytes, shown: str) -> dict[str, Any]:
    import tomli  # Stages use this module too, and read no TOML.

    with _reading(shown):
        text = content.decode("utf-8-sig")
        try:
            entries = tomli.loads(text)
        except tomli.TOMLDecodeError:
            if marker := _CONFLICT_MARKER.search(text):
                line = text.count("\n", 0, marker.start()) + 1
                raise BuildError(f"{shown} has a merge conflict marker on line {line}.") from None
            raise
    check_depth(entries, shown)
    return entries


def read_json(file: Path, shown: str, *, strict: bool = False, may_be_pipe: bool = False) -> Table:
    with _reading(shown):
        if file.stat().st_size > MAX_JSON_BYTES:
            raise BuildError(f"{shown} is larger than the limit of {MAX_JSON_BYTES // 2**20} MiB")
        entries = parse_json(read_file(file, may_be_pipe=may_be_pipe), shown, strict=strict)
    if not isinstance(entries, dict):
        raise BuildError(f"{shown} must hold a JSON object")
    return Table(entries, shown)


def parse_json(content: bytes, shown: str, *, strict: bool = False) -> Any:
    """Parses JSON. `strict` refuses a repeated key, since a person's first value would be lost."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise BuildError(f"{shown} has the key {key!r} twice in one object; merge them or remove one")
        return dict(pairs)

    with _reading(shown, " is not valid JSON"):
        document = json.loads(content, object_pairs_hook=unique if strict else None)
    check_depth(document, shown)
    return document


@contextmanager
def _reading(shown: str, invalid: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"{shown} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise BuildError(f"{shown}{invalid}: {error}") from None
    except RecursionError:
        raise BuildError(f"{shown} {TOO_DEEP}") from None
