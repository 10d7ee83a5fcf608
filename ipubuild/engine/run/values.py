"""Turns inputs into arguments, and results into blobs, as their annotations say."""

import dataclasses
import importlib
import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

from ipubuild import codec
from ipubuild.engine.content import (
    Given,
    LocalFile,
    LocalFolder,
    Resolved,
    blob_of,
    chunks_of,
    store_file,
    store_folder,
    write_file,
    write_folder,
)
from ipubuild.engine.declare.inputs import Function
from ipubuild.engine.declare.results import Joined
from ipubuild.errors import BuildError, suggestion
from ipubuild.store.blob import Blob, Tree, inline_blob
from ipubuild.store.blobs import Blobs


def function_named(name: str) -> Any:
    module, _, attribute = name.partition(":")
    imported = importlib.import_module(module)
    try:
        return attrgetter(attribute)(imported)
    except AttributeError:
        functions = [each for each, found in vars(imported).items() if inspect.isfunction(found)]
        hint = suggestion(attribute, functions)
        raise BuildError(f"{module} has no function {attribute!r}. {hint}") from None


def load(value: Resolved, annotation: Any, blobs: Blobs, folder: Path, where: str) -> Any:
    """`folder` is for copies of what is wanted as a Path."""
    if isinstance(value, Function):
        return function_named(value.name)
    wanted = _without_none(annotation)
    if isinstance(value, Given) or _is_literal(value):
        plain = _plain(value)
        return inline_blob(plain) if wanted is Blob else codec.structure(plain, annotation, where)
    if wanted is Path:
        return _as_path(value, blobs, folder, where)
    if isinstance(value, Blob | LocalFile):
        blob = blob_of(value)
        if wanted is Blob:
            return blob
        data = b"".join(chunks_of(value, blobs))
        if blob.kind == "text" or (wanted is str and blob.kind != "value"):
            return data if wanted is bytes else codec.structure(data.decode(), annotation, where)
        if blob.kind != "value" and wanted in (bytes, Any):
            return data
        return codec.decode(data, annotation, str(value.path) if isinstance(value, LocalFile) else where)
    if isinstance(value, Sequence):
        kinds = typing.get_args(wanted) or (Any,)
        kinds = kinds if len(kinds) > 1 and ... not in kinds else kinds[:1] * len(value)
        pairs = enumerate(zip(value, kinds, strict=True))
        items = [load(item, kind, blobs, folder, f"{where}[{index}]") for index, (item, kind) in pairs]
        return tuple(items) if typing.get_origin(wanted) is tuple else items
    entries = value.files if isinstance(value, LocalFolder) else value
    loaded = {
        name: load(entry, _entry_type(wanted, name), blobs, folder, f"{where}.{name}")
        for name, entry in entries.items()
    }
    return wanted(**loaded) if _has_fields(wanted) else loaded


def save(value: Any, annotation: Any, blobs: Blobs, split: int = 0) -> Tree:
    """`split` is how many levels of fields or entries become outputs of their own."""
    if isinstance(value, Blob):
        return value
    if isinstance(value, bytes):
        return blobs.put(value)
    if isinstance(value, str) and annotation in (str, Any):
        return blobs.put(value.encode(), "text")
    if isinstance(value, Path):
        return store_folder(value, blobs) if value.is_dir() else store_file(value, blobs)
    if isinstance(value, Joined):
        return blobs.join([part if isinstance(part, Blob) else blobs.put(part) for part in value.parts])
    if split and isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {
            name: save(value[name], _entry_type(annotation, name), blobs, split - 1) for name in sorted(value)
        }
    if split > 1 and _has_fields(type(value)):
        fields = getattr(value, "__attrs_attrs__", None) or dataclasses.fields(value)
        hints = typing.get_type_hints(type(value))
        return {
            field.name: save(getattr(value, field.name), hints.get(field.name, Any), blobs, split - 1)
            for field in fields
        }
    return blobs.put(codec.encode(value, annotation), "value")


def _as_path(value: Resolved, blobs: Blobs, folder: Path, where: str) -> Path:
    if isinstance(value, LocalFile | LocalFolder):
        return value.path
    path = folder / str(len(list(folder.iterdir()))) / (where.rpartition(".")[2].replace("/", "_") or "value")
    path.parent.mkdir()
    if isinstance(value, Blob):
        write_file(value, path, blobs)
    else:
        write_folder(value, path, blobs)
    return path


def _is_literal(value: Resolved) -> bool:
    if isinstance(value, Mapping | Sequence):
        return all(map(_is_literal, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Given)


def _plain(value: Any) -> Any:
    if isinstance(value, Given):
        return value.value
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value]


def _without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        members = [member for member in typing.get_args(annotation) if member is not type(None)]
        return members[0] if len(members) == 1 else annotation
    return annotation


def _has_fields(annotation: Any) -> bool:
    return hasattr(annotation, "__attrs_attrs__") or dataclasses.is_dataclass(annotation)


def _entry_type(annotation: Any, name: str) -> Any:
    if _has_fields(annotation):
        return typing.get_type_hints(annotation).get(name, Any)
    origin = typing.get_origin(annotation := _without_none(annotation)) or annotation
    if origin is not Any and not (isinstance(origin, type) and issubclass(origin, Mapping)):
        raise BuildError(f"Several named inputs cannot arrive as {annotation}. Use a dict, or a Path.")
    return (typing.get_args(annotation) or (Any,))[-1]
