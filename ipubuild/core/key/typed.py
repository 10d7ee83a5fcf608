"""A literal argument whose class JSON would lose, in a form that names the class and does not import it."""

from dataclasses import dataclass
from typing import Any, Literal

Form = Literal["fields", "pairs", "items", "scalar"]


@dataclass(frozen=True)
class Typed:
    """It travels inside a `Given`. `content` is resolved: a dict by field, a list, or one value."""

    classes: tuple[str, ...]  # The full names of its class, and then of the bases.
    form: Form
    content: Any
    restored: tuple[str, ...] = ()  # The attributes that its constructor would not give back.
    as_dict: Any = None  # An instance as the codec writes it, for a parameter that takes a dict.
