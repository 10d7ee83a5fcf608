"""Fills in the page's templates. Whatever they are given reaches the page as text."""

from functools import cache
from typing import Any

import jinja2

from ipubuild.core.events import moment
from ipubuild.core.run import logs

MOST = 3  # Of the diagnostics in folded output.


def render(template: str, package: str = __package__, **parts: Any) -> str:
    """Another package's templates may use the macros of these."""
    return _templates(package).get_template(template).render(parts)


@cache
def _templates(package: str) -> jinja2.Environment:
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
    templates.filters["folded"] = folded
    templates.filters["kind"] = logs.kind_of
    return templates


def lines(output: str) -> list[str]:
    return "\n".join(map(logs.plain, output.split("\n"))).strip().split("\n")


def folded(every: list[str], head: int, tail: int, kind: str) -> list[str]:
    """Returns the first and the last lines, and the first few diagnostics of a kind between them."""
    cut = max(0, len(every) - tail)
    return logs.excerpt("\n".join(every[:cut]), head, {kind: MOST}) + every[cut:]
