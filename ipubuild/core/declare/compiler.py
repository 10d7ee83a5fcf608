"""What a compiler tells the engine: its kind of rule, and how to describe, compare and chart its files."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.core.declare.stage import Stage
from ipubuild.core.declare.target import Target


class Chart(NamedTuple):
    """A file's part of the report. The page takes the HTML as it is, so the compiler escapes its text.

    `against` is given the base's file, and returns HTML for a summary and for further sections. It returns
    None if it cannot read that file.
    """

    figures: Mapping[str, str]  # For the page's header, by label.
    sections: str
    against: Callable[[Path], tuple[str, str] | None] = lambda _: ("", "")


class Compiler:
    """Override what you have. Every no-op build makes one, so import anything slow inside its methods."""

    suffix = ""  # The end of its files' names.
    variants: Sequence[str] = ()  # Variables that try something in place of rules/, and so have no lock.

    def target(self, name: str, rule: dict[str, Any], root: Path, given: Mapping[str, str]) -> Target | None:
        """Makes the target of a rule of its own kind, whose actions are its tasks."""
        return None

    def figures(self, file: Path) -> dict[str, int]:
        """Returns the numbers that a lock keeps about a file."""
        return {}

    def compare_files(self, a: Path, b: Path) -> list[str]:
        """Says how two files differ, if it can read them. They may have any name."""
        return []

    def compare_values(self, stage: Stage, output: str, a: bytes, b: bytes) -> list[str]:
        """Internal. Says how two encoded values differ, if they are of one of its stages."""
        return []

    def chart(self, context: Any, file: Path) -> Chart | None:
        """Charts the file that is named after the target. `context` is what an action is given."""
        return None

    def chart_failure(self, facts: Mapping[str, Any]) -> str:
        """Internal. Returns HTML for the facts of an `Infeasible` error."""
        return ""


def returned(value: Any, annotation: Any, owner: object, method: str) -> Any:
    """Checks what a compiler gave, before it reaches a lock or a page."""
    from ipubuild.core import codec

    return codec.structure(value, annotation, f"What {type(owner).__name__}.{method} returned")
