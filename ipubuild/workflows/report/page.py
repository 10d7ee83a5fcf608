"""Gathers the report's parts and writes the page."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from ipubuild.files import write_atomically
from ipubuild.package.read import read
from ipubuild.workflows.context import Context
from ipubuild.workflows.report import device, search, stages, verdicts


def run(context: Context) -> None:
    engine, target = context.engine, context.target
    engine.build(target.outputs)
    package = target.outputs.get(f"{target.name}.ipupkg") if isinstance(target.outputs, Mapping) else None
    judged = verdicts.find(context)  # It settles their stages, so it comes before the rest.
    state = context.variables.get("state", f"build/{target.name}.search.json")
    page = render(
        target=target.name,
        verdicts=judged,
        build=stages.describe(engine, target),
        device=device.describe(read(engine.load(package, Path))) if package else None,
        search=search.describe(context.root, state),
    )
    name = f"build/{target.name}.report.html"
    write_atomically(context.root / name, page)
    context.say(f"Wrote {name}")


def render(**parts: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["commas"] = "{:,}".format
    templates.filters["percent"] = lambda part, whole: f"{100 * part / (whole or 1):.2f}%"
    templates.filters["utc"] = lambda when: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(when))
    return templates.get_template("page.html").render(parts)
