"""A search's files: its checkpoint, and the recipe beside the rule. It loses no file that it replaces."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

from ipubuild.core.errors import BuildError
from ipubuild.core.files import expand_home, read_file, write_atomically
from ipubuild.ipu.stages.variant import Given


def given(root: Path, name: str) -> Given:
    try:
        return Given(name, read_file(root / expand_home(name, name), may_be_pipe=True))
    except OSError as error:
        raise BuildError(f"{name} cannot be read: {error.strerror}") from None


def write(file: Path, document: Any) -> None:
    write_atomically(file, _text(document, "") + "\n")


def keep_copy(file: Path) -> Path:
    """Copies T.recipe.json to the first free T.recipe.N.json, unless an earlier one has the same bytes."""
    content = file.read_bytes()
    for number in itertools.count(1):
        copy = file.with_suffix(f".{number}{file.suffix}")
        if not os.path.lexists(copy) or (copy.is_file() and copy.read_bytes() == content):
            break
    copy.write_bytes(content)
    return copy


def _text(value: Any, indent: str) -> str:
    """Indented JSON, but with a grid or an embedding on one line, so that a recipe reads well in a review."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        items = [f"{inner}{_text(key, '')}: {_text(item, inner)}" for key, item in sorted(value.items())]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, list | tuple) and not all(isinstance(item, int) for item in value):
        return "[\n" + ",\n".join(inner + _text(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)
