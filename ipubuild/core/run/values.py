"""Turns inputs into arguments, and results into blobs, as their annotations say."""

import importlib
import inspect
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from ipubuild.core import codec, typeinfo
from ipubuild.core.codec.reading import class_named, maker
from ipubuild.core.codec.writing import check_builtin, needs_tag
from ipubuild.core.declare.inputs import Function
from ipubuild.core.declare.results import Joined
from ipubuild.core.errors import BuildError, prefixed, suggestion
from ipubuild.core.key.content import (
    Given,
    LocalFile,
    LocalFolder,
    Resolved,
    blob_of,
    chunks_of,
    write_file,
    write_folder,
)
from ipubuild.core.key.typed import Typed
from ipubuild.core.run.outputs import store_result
from ipubuild.core.store.blob import Blob, Tree, inline_blob, leaves
from ipubuild.core.store.blobs import Blobs
from ipubuild.core.store.streams import gathered
from ipubuild.core.typeinfo import ANY, SETS, TAG, Shape, shape_of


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
    try:
        return _Loader(blobs, folder).load(value, shape_of(annotation), where)
    except RecursionError:
        raise BuildError(f"{where or 'The input'} is nested too deeply.") from None


def save(value: Any, annotation: Any, blobs: Blobs, split: int = 0) -> Tree:
    """`split` is how many levels of fields or entries become outputs of their own."""
    tree = _save(value, shape_of(annotation), blobs, split, "result")
    for name, count in Counter(name for name, _ in leaves(tree)).items():
        if count > 1:
            raise BuildError(f"Two outputs of the result are both named {name!r}.")
    return tree


def _save(value: Any, shape: Shape, blobs: Blobs, split: int, where: str) -> Tree:
    checking = prefixed(where, ValueError)
    if isinstance(value, Blob):
        return value
    if isinstance(value, bytes) or (isinstance(value, str) and shape.annotation in (str, Any)):
        with checking:
            check_builtin(value, shape)
            data = typeinfo.base_value(value) if isinstance(value, bytes) else str.encode(value)
        return blobs.put(data, "bytes" if isinstance(value, bytes) else "text")
    if isinstance(value, Path):
        return store_result(value, blobs)
    if isinstance(value, Joined):
        return blobs.join([part if isinstance(part, Blob) else blobs.put(part) for part in value.parts])
    if split and isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        with checking:
            check_builtin(value, shape)
            parts = {typeinfo.base_value(name): value[name] for name in sorted(value)}
            for name in parts:
                typeinfo.check_text(name)
    elif split > 1 and typeinfo.has_fields(type(value)):
        with checking:
            parts = _fields(value, shape)
        shape = shape_of(value.__class__)
    else:
        return blobs.put(codec.encode(value, shape.annotation, where), "value")
    return {
        name: _save(part, shape.entry(name), blobs, split - 1, f"{where}[{name!r}]")
        for name, part in parts.items()
    }


def _fields(instance: Any, shape: Shape) -> dict[str, Any]:
    """The outputs of an instance that is split."""
    kind: Any = type(instance)
    fields = typeinfo.fields_of(kind)
    assigned = {field.name for field in fields if not field.parameter}
    if lost := [name for name in typeinfo.not_rebuilt(instance) if name not in assigned]:
        raise ValueError(f"a {kind.__name__} that is made again from its fields has another {lost[0]!r}")
    parts = {field.name: getattr(instance, field.name) for field in fields}
    if needs_tag(kind, shape) and typeinfo.passes_for_its_base(kind):
        if TAG in parts:
            raise ValueError(f"{kind.__name__} has a field {TAG!r}, where the name of its class must go")
        parts[TAG] = kind.__name__
    return parts


@dataclass(frozen=True)
class _Loader:
    blobs: Blobs
    folder: Path

    def load(self, value: Resolved, shape: Shape, where: str) -> Any:
        if isinstance(value, Function):
            return function_named(value.name)
        if isinstance(value, Given) and isinstance(value.value, Typed):
            return self._typed(value.value, shape, where)
        if isinstance(value, Given) or _is_plain(value):
            plain = _plain(value)
            return (
                inline_blob(plain)
                if shape.origin is Blob
                else codec.structure(plain, shape.annotation, where)
            )
        if shape.origin is Path:
            return _as_path(value, self.blobs, self.folder, where)
        if isinstance(value, Blob | LocalFile):
            return blob_of(value) if shape.origin is Blob else self._content(value, shape, where)
        if isinstance(value, Sequence):
            return self._items(value, shape, where)
        entries = value.files if isinstance(value, LocalFolder) else value
        if shape.has_fields or (TAG in entries and _wants_instance(shape)):
            return self._untyped_instance(entries, shape, where)
        if not entries:
            return codec.structure({}, shape.annotation, where)
        return self._entries([(Given(name), entry) for name, entry in entries.items()], shape, where)

    def _content(self, value: Blob | LocalFile, shape: Shape, where: str) -> Any:
        kind = blob_of(value).kind
        data = gathered(chunks_of(value, self.blobs))
        if kind != "value":
            admitted = {member.origin for member in shape.members or [shape]}
            if shape.origin is bytes or (kind != "text" and admitted & {bytes, Any}):
                return data
            if kind == "text" or shape.origin is str:
                with prefixed(f"{where} is not text", UnicodeDecodeError):
                    return codec.structure(data.decode(), shape.annotation, where)
        return codec.decode(
            data, shape.annotation, str(value.path) if isinstance(value, LocalFile) else where
        )

    def _items(self, items: Sequence[Resolved], shape: Shape, where: str) -> Any:
        shape = _member(shape, lambda each: each.is_collection or each.positions is not None)
        is_sized = shape.positions is not None
        # An annotation that only a list's interface must meet, such as Iterable, gets a list.
        if not (
            shape.is_collection
            or is_sized
            or shape.origin is Any
            or shape.origin in (Iterable, Collection, object)
        ):
            raise BuildError(f"{where} is a list, which cannot arrive as {shape.annotation}.")
        each = shape_of(shape.arguments[0]) if shape.arguments and not shape.members else ANY
        shapes = [each] * len(items) if shape.positions is None else shape.positions
        if len(shapes) != len(items):
            raise BuildError(f"{where} has {len(items)} items, which do not fit {shape.annotation}.")
        loaded = [self.load(item, shapes[index], f"{where}[{index}]") for index, item in enumerate(items)]
        are_literals = all(isinstance(item, Given) or _is_plain(item) for item in items)
        if not (shape.is_collection or is_sized) or (shape.origin is Sequence and not are_literals):
            return loaded
        return _made(maker(shape), list(map(_hashable, loaded)) if shape.origin in SETS else loaded, where)

    def _entries(self, pairs: Sequence[Sequence[Resolved]], shape: Shape, where: str) -> Any:
        shape = _member(shape, lambda each: each.is_mapping)
        if not (shape.is_mapping or shape.origin is Any):
            raise BuildError(
                f"{where}: several named inputs cannot arrive as {shape.annotation}. Use a dict, or a Path."
            )
        loaded = {}
        for name, entry in pairs:
            key = self._key(name, shape.key, where)
            if key in loaded:
                raise BuildError(f"{where} has two keys that would both arrive as {key!r}.")
            loaded[key] = self.load(entry, shape.entry(key), f"{where}.{key}")
        is_concrete = shape.is_mapping and issubclass(shape.origin, dict) and shape.origin is not defaultdict
        return _made(shape.origin, loaded, where) if is_concrete else loaded

    def _key(self, name: Resolved, shape: Shape, where: str) -> Any:
        if shape.origin is str and isinstance(name, Given) and isinstance(name.value, int | float | None):
            return json.dumps(name.value)
        return _hashable(self.load(name, shape, f"a key of {where}"))

    def _untyped_instance(self, entries: Mapping[str, Resolved], shape: Shape, where: str) -> Any:
        """An instance from a dict of inputs, or from a result that was split."""
        if TAG in entries and TAG not in shape.hints:
            with prefixed(where, ValueError):
                shape = shape_of(class_named(self.load(entries[TAG], shape_of(str), where), shape))
            entries = {name: entry for name, entry in entries.items() if name != TAG}
        assigned = [field.name for field in typeinfo.fields_of(shape.origin) if not field.parameter]
        return self._instance(entries, shape, [name for name in assigned if name in entries], where)

    def _instance(
        self, entries: Mapping[str, Resolved], shape: Shape, restored: Sequence[str], where: str
    ) -> Any:
        """`restored` names the attributes to assign after the constructor has run."""
        parameters = {field.name: field.parameter for field in typeinfo.fields_of(shape.origin)}
        loaded = {
            name: self.load(entry, shape.entry(name), f"{where}.{name}") for name, entry in entries.items()
        }
        taken = [name for name in loaded if parameters.get(name) or name not in restored]
        arguments = {parameters.get(name) or name: loaded[name] for name in taken}
        instance = _made(lambda named: shape.origin(**named), arguments, where)
        for name in restored:
            object.__setattr__(instance, name, loaded[name])
        return instance

    def _typed(self, typed: Typed, shape: Shape, where: str) -> Any:
        """A literal arrives as its own class wherever the annotation admits that, and else is converted."""
        own = _own_class(typed, shape, where)
        if typed.form == "fields":
            if own:
                return self._instance(typed.content, own, typed.restored, where)
            if shape.has_fields:
                return self._instance(typed.content, shape, (), where)
            if typed.as_dict is not None:
                return codec.structure(
                    typed.as_dict, _member(shape, lambda each: each.is_mapping).annotation, where
                )
            return self.load(typed.content, shape, where)
        if own and typed.restored:
            raise BuildError(f"{where} would lose its attribute {typed.restored[0]!r}. Use an attrs class.")
        if typed.form == "pairs":
            if shape.has_fields and not own:
                names = {self._key(name, shape_of(str), where): entry for name, entry in typed.content}
                return self._untyped_instance(names, shape, where)
            return self._entries(typed.content, own or shape, where)
        if not own:
            return self.load(typed.content, shape, where)
        if typed.form == "items" and (own.is_collection or own.positions is not None):
            return self._items(typed.content, own, where)
        content = self.load(typed.content, ANY, where)
        return _made(own.origin, content if typed.form == "items" else _hashable(content), where)


def _own_class(typed: Typed, shape: Shape, where: str) -> Shape | None:
    """The literal's own class, unless the annotation asks for another.

    It looks only among the modules that are imported, since their code is in the stage's key.
    """
    name, *bases = typed.classes
    members = [each for each in shape.members or [shape] if isinstance(each.origin, type)]
    if exact := [each for each in members if typeinfo.full_name(each.origin) == name]:
        return exact[0]
    # A built-in type asks for the plain content, and so does no annotation where the value has fields.
    wanted = [each.origin for each in members if each.origin.__module__ != "builtins"]
    is_open = shape.origin is object or (shape.origin is Any and typed.form != "fields")
    if not is_open and not any(typeinfo.full_name(each) in bases for each in wanted):
        return None
    if kind := typeinfo.loaded_class(name):
        return shape if typed.form == "scalar" and shape.origin is Path else shape_of(kind)
    raise BuildError(
        f"{where} is a {name}, which the stage's module does not import. "
        "Define the class at the top of a module, and import that module at the top of the stage's."
    )


def _wants_instance(union: Shape) -> bool:
    """A dict that names a class stands for an instance only where there is no room for the dict itself."""
    return any(each.has_fields for each in union.members) and not any(
        each.is_mapping for each in union.members
    )


def _member(shape: Shape, fits: Callable[[Shape], bool]) -> Shape:
    return next(filter(fits, shape.members), shape)


def _made(make: Callable[[Any], Any], content: Any, where: str) -> Any:
    with prefixed(f"{where} does not fit its annotation", (TypeError, ValueError, AttributeError)):
        return make(content)


def _hashable(value: Any) -> Any:
    """A key or a member of a set can only have been a tuple where it now is a list."""
    return tuple(map(_hashable, value)) if type(value) is list else value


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


def _is_plain(value: Resolved) -> bool:
    """Whether the codec can read it in one go. An empty mapping is an empty folder, and no literal."""
    if isinstance(value, Mapping):
        return bool(value) and TAG not in value and all(map(_is_plain, value.values()))
    if isinstance(value, Sequence):
        return all(map(_is_plain, value))
    return isinstance(value, Given) and not isinstance(value.value, Typed)


def _plain(value: Any) -> Any:
    if isinstance(value, Given):
        return value.value
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value]
