"""Fills in the page's templates. Whatever they are given reaches the page as text."""

import re
from typing import Any

import jinja2

from ipubuild.core.events import moment

_CONTROLS = re.compile(
    r"""
    \x1b\[ [0-?]* [ -/]* [@-~]                     # ECMA-48's control sequences, such as colours,
    | \x1b[\]PX^_] [^\x07\x1b\n]* (\x07|\x1b\\)    # its control strings, such as links,
    | \x1b [ -/]* [0-~]                            # other escapes,
    | [\x00-\x08\x0b\x0c\x0e-\x1f\x7f]             # and control characters but for tabs and line ends.
    """,
    re.VERBOSE,
)


def render(template: str, package: str = __package__, **parts: Any) -> str:
    """Another package's templates may use the macros of these."""
    loaders = [jinja2.PackageLoader(each, "templates") for each in (package, __package__)]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["commas"] = "{:,}".format
    templates.filters["percent"] = lambda part, whole: f"{100 * part / (whole or 1):.2f}%"
    templates.filters["utc"] = moment
    templates.filters["lines"] = lines
    return templates.get_template(template).render(parts)


def lines(output: str) -> list[str]:
    """Without escape codes. Of a line that a progress bar rewrote, the last state is left."""
    plain = _CONTROLS.sub("", output).strip().split("\n")
    return [line.rstrip("\r").rpartition("\r")[2] for line in plain]
