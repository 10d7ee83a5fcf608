"""Keeps a base from being built on today's files, where its copy could not be mounted over them.

An editable install or an absolute path then leads into the work tree. That is harmless only for as long as
what it finds there is what the revision has.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

from ipubuild.core.errors import BuildError

VARIABLE = "IPUBUILD_WORK_TREE"


class WorkTree(NamedTuple):
    top: str
    copy: str
    shared: list[str]  # Its parts that the base uses where they are, such as an environment.

    @staticmethod
    def of(environ: Mapping[str, str]) -> "WorkTree | None":
        """Returns None unless this is the build of such a base."""
        return WorkTree(*json.loads(environ[VARIABLE])) if VARIABLE in environ else None

    def twin(self, real: str) -> str:
        """Returns the revision's own path for one in the work tree, and any other as it is."""
        is_shared = f"{real}/".startswith(tuple(f"{folder}/" for folder in self.shared))
        return (
            self.copy + real[len(self.top) :]
            if f"{real}/".startswith(f"{self.top}/") and not is_shared
            else real
        )

    def refusal(self, path: object) -> BuildError:
        return BuildError(
            f"The base uses {path} in the work tree, which is not as the revision has it. An editable "
            "install or an absolute path leads there, and the base cannot be mounted in its place here. "
            "Name the file by its path from the project, or build the revision in a clone and give that "
            "clone's build/ as the base."
        )
