"""Recipes: decisions only, each at a path such as ("plans", "encoder.up", "grid"). See docs/recipes.md."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

import attrs
from attrs import frozen

from ipubuild.core import codec
from ipubuild.core.errors import BuildError, suggestion
from ipubuild.ipu.compiler.mid.layout import OwnerMap

VERSION = 1
Path = tuple[str, ...]
CastStorage = Literal["Separate", "ReuseIfSmaller"]

_NAME = "*"  # Stands for the name of any operator, input or site.
_NAMES = list[str]  # A list that switches on each name in it, or else an object of names and booleans.
_SCHEMA: dict[str, Any] = {
    "plans": {
        _NAME: {
            "grid": tuple[int, ...],
            "paired": Literal["left", "right"],
            "precision": Literal["fp8", "fp16"],
            "key_block": int,
            "passes": int,
            "fused": bool,
            "folded": bool,
            "transposed": bool,
            "prefetch": bool,
            "hoisted": bool,
            "bands": bool,
        }
    },
    "budget": int | None,
    "open_boundaries": _NAMES,
    "cast_before_copies": _NAMES,
    "resident": _NAMES,
    "cast_storage": {
        "default": CastStorage,
        "operators": {_NAME: CastStorage},
        "sites": {_NAME: CastStorage},
    },
    "owners": {"inputs": {_NAME: OwnerMap}, "operators": {_NAME: OwnerMap}, "results": {_NAME: OwnerMap}},
    "packing_rows": int | None,
    "packing": {_NAME: {"rows": int | None, "workspace": OwnerMap}},
    "copies": {_NAME: Literal["Automatic", "Direct", "Staged"]},
    "parallel_reductions": int,
    "reduction_groups": tuple[tuple[str, ...], ...],
    "disjoint_copy_sources": bool,
}


@frozen
class Machine:
    precision: Literal["fp8", "fp16"]
    tiles: int


@frozen
class Recipe:
    """Its entries are sorted by path."""

    entries: tuple[tuple[Path, Any], ...] = ()

    def edited(self, changes: Mapping[Path, Any]) -> "Recipe":
        return Recipe(tuple(sorted((dict(self.entries) | dict(changes)).items())))

    def as_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {"version": VERSION}
        for path, value in self.entries:
            table = document
            for key in path[:-1]:
                table = table.setdefault(key, {})
            table[path[-1]] = plain(value)
        lists = [key for key, table in document.items() if _SCHEMA.get(key) is _NAMES and all(table.values())]
        return document | {key: list(document[key]) for key in lists}


@frozen
class Site:
    """The name `operation:role/child[coordinates]`, less its coordinates."""

    operation: str
    role: tuple[str, ...]

    @staticmethod
    def of(name: str) -> "Site":
        operation, _, role = name.rpartition(":")
        return Site(operation, tuple(re.sub(r"\[.*?]", "", role).split("/")))


def site_in(path: Path) -> str | None:
    """The site that an entry is about, if any."""
    match path:
        case ("cast_storage", "sites", site) | ("owners", "results", site):
            return site
        case ("cast_before_copies" | "copies" | "packing", site, *_):
            return site
    return None


def plain(value: Any) -> Any:
    """An entry's value as JSON has it."""
    if attrs.has(type(value)):
        return {name: plain(item) for name, item in attrs.asdict(value).items() if item is not None}
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value


def parse(document: Mapping[str, Any]) -> Recipe:
    tables = dict(document)
    if (version := tables.pop("version", VERSION)) != VERSION:
        raise BuildError(f"version is {version!r}, and this ipubuild reads version {VERSION}.")
    return Recipe().edited(dict(_entries((), tables, _SCHEMA)))


def shown(path: Path) -> str:
    return path[0] + "".join(f'["{key}"]' for key in path[1:])


def _entries(path: Path, value: Any, schema: Any) -> Iterator[tuple[Path, Any]]:
    if schema is _NAMES and isinstance(value, dict):
        yield from _entries(path, value, {_NAME: bool})
    elif schema is _NAMES:
        names = codec.structure(_of_kind(path, value, list), _NAMES, shown(path))
        if repeated := {name for name in names if names.count(name) > 1}:
            raise BuildError(f"{shown(path)} names {min(repeated)!r} twice. Remove one.")
        yield from (((*path, name), True) for name in names)
    elif isinstance(schema, dict):
        for key, item in _of_kind(path, value, dict).items():
            if _NAME not in schema and key not in schema:
                raise BuildError(f"unknown key {shown((*path, key))}. {suggestion(key, schema)}")
            yield from _entries((*path, key), item, schema[_NAME if _NAME in schema else key])
    elif get_origin(schema) is Literal:
        words = {word.lower(): word for word in get_args(schema)}
        if (word := str(value).strip().lower()) not in words:
            raise BuildError(f"{shown(path)} is {value!r:.60}. {suggestion(word, words.values())}")
        yield path, words[word]
    else:
        yield path, codec.structure(value, schema, shown(path))


def _of_kind(path: Path, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        wanted = "a list" if kind is list else "an object"
        raise BuildError(f"{shown(path)} must be {wanted}, not {value!r:.60}")
    return value
