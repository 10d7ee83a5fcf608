"""A rule's `[variables]`, and how the name of a file goes into a command."""

import re
from collections.abc import Mapping
from typing import Any

from ipubuild.core.declare.placeholders import PLACEHOLDER, filled
from ipubuild.core.errors import BuildError
from ipubuild.core.tables import Table
from ipubuild.core.tasks import catalog

OF_A_FILE = ("file", "stem")
# A word may also begin inside an argument, which is then a shell's script.
_BEFORE_A_WORD = re.compile(r"""(^|[\s<>])["']?\Z""")
_OPTION_MARKS = ("-", "@", "+")


def defaults(table: Table, stages: Mapping[str, Any]) -> dict[str, str]:
    taken = dict.fromkeys(catalog.VARIABLES, "ipubuild's tasks take a variable of that name")
    taken |= dict.fromkeys(OF_A_FILE, "foreach gives that name a meaning")
    taken |= {name: "a foreach stage has that name" for name in stages if "foreach" in stages[name]}
    for name in table.entries:
        if not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
            raise BuildError(f"{name!r} cannot name a variable. Use letters, digits, '_' and '-'.")
        if name in taken:
            raise BuildError(f"Rename the variable {name}: {taken[name]}.")
    return {name: table.text(name) for name in table.entries}


def argument(text: str, values: Mapping[str, str]) -> str:
    """Fills one item of `run`. A file's name that begins a word is written so that it is no option."""

    def guarded(found: re.Match[str]) -> str:
        is_risky = found["name"] in OF_A_FILE and values.get(found["name"], "").startswith(_OPTION_MARKS)
        if is_risky and _BEFORE_A_WORD.search(filled(text[: found.start()], values)):
            return f"./{found[0]}"
        return found[0]

    return str(filled(PLACEHOLDER.sub(guarded, text), values))


def as_path(name: str) -> str:
    """Returns a file's name in a form that no program takes for an option."""
    return f"./{name}" if name.startswith(_OPTION_MARKS) else name
