"""A stage's `scratch` setting."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.files import is_inside


class Scratch(NamedTuple):
    folder: str  # Inside the working folder.
    name: str = ""  # Stages with one name share the folder.
    keep: bool = False  # A promise that the tool checks this cache itself.

    @staticmethod
    def of(setting: object) -> "Scratch":
        """Reads a folder's name, or a table of these fields."""
        given = dict(setting) if isinstance(setting, Mapping) else {"folder": setting}
        for field in given:
            if field not in Scratch._fields:
                raise BuildError(f"scratch has no setting {field!r}. {suggestion(field, Scratch._fields)}")
        folder, name, keep = given.get("folder"), given.get("name", ""), given.get("keep", False)
        if not isinstance(folder, str) or not is_inside(folder) or os.path.normpath(folder) == ".":
            raise BuildError(f"scratch must name a folder inside the working folder, not {folder!r}.")
        if not isinstance(name, str):
            raise BuildError(f"scratch.name must be a string, not {name!r}.")
        if not isinstance(keep, bool):
            raise BuildError(f"scratch.keep must be true or false, not {keep!r}.")
        return Scratch(os.path.normpath(folder), name, keep)

    def holds(self, path: str) -> bool:
        """Says whether a path in the working folder is this folder, or lies in it."""
        return f"{path}/".startswith(f"{self.folder}/")
