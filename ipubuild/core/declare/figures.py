"""Figures: the numbers that a run measures, such as a card's cycles."""

import re
from collections.abc import Mapping

from ipubuild.core.errors import BuildError


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name.isprintable() or not re.fullmatch(r"\w([^,=]*[^,= ])?", name):
        raise BuildError(f"{name!r} cannot name a figure. Use words, with no ',' or '='.")


def check_declared(figures: object) -> None:
    """A stage lists its figures' names, or gives a regular expression for each."""
    if not isinstance(figures, list | tuple | Mapping):
        raise BuildError(f'figures must be a list, such as ["cycles"], or a table, not {figures!r}.')
    for name in figures:
        check_name(name)
    for name, pattern in figures.items() if isinstance(figures, Mapping) else ():
        if not isinstance(pattern, str):
            raise BuildError(
                f"figures.{name} must be a regular expression. Bounds go in the rule's own [figures] table."
            )
        try:
            groups = re.compile(pattern).groups
        except re.error as error:
            raise BuildError(f"figures.{name} is no regular expression: {error}.") from None
        if groups != 1:
            raise BuildError(f"figures.{name} must have one group, (...), around the number, not {groups}.")
