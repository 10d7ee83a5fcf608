"""What a stage's function can use and return, beyond plain values."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ipubuild.core.declare.figures import check_name
from ipubuild.core.errors import BuildError
from ipubuild.core.store.blob import Blob

listeners: list[Callable[[float, float, str], None]] = []  # A worker adds one. Elsewhere, reports go nowhere.
notes: list[str] = []
warnings: list[str] = []
figures: dict[str, float] = {}


@dataclass(eq=False)
class Memo:
    """An argument for what saves a stage time and cannot change its result. It is in no key.

    The function finds in `data` what the last run left there, if anything, and may replace it. Stages share
    a memo if they give the same name and have the same code: their own, or else that of the module `code`.
    """

    name: str
    code: str | None = None
    data: bytes = b""


@dataclass(frozen=True)
class Joined:
    """Bytes made of parts, end to end. A part that is already in the store is not stored again."""

    parts: Sequence[bytes | Blob]


@dataclass(frozen=True)
class Verdict:
    """A pass or a failure. Either one is kept, and stands for as long as the stage's key does."""

    passed: bool
    summary: str
    details: dict[str, Any] = field(default_factory=dict)


def note(text: str) -> None:
    """Adds a few words to the running stage's line, and to its entry in build/last-run.json."""
    if listeners:
        notes.append(text)


def figure(name: str, value: float) -> None:
    """Keeps a number that the running stage has measured with its result. The last one of a name stands."""
    import numbers

    check_name(name)
    is_finite = False
    with suppress(TypeError, ValueError, OverflowError):  # An array or a tensor of one element will do.
        is_finite = not isinstance(value, bool) and math.isfinite(value)
    if not is_finite:
        raise BuildError(f"The figure {name} must be a finite number, not {value!r:.60}.")
    if listeners:
        is_whole = isinstance(value, numbers.Integral) and abs(value) < 2**63  # As in TOML.
        figures[name] = int(value) if is_whole else float(value)


def warn(text: str) -> None:
    """Internal. The warning is kept with the result, and each build that uses that repeats it."""
    if listeners:
        warnings.append(text)


def progress(done: float, total: float, what: str = "") -> None:
    """Reports how far the running stage has got. Any thread may call it, as often as it likes."""
    for listener in listeners:
        listener(done, total, what)
