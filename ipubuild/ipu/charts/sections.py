"""Renders a package's sections of the report."""

from functools import partial
from pathlib import Path
from typing import Any

from jinja2.filters import do_filesizeformat

from ipubuild.core.declare.compiler import Chart
from ipubuild.core.tasks.context import Context
from ipubuild.core.tasks.report.render import render
from ipubuild.ipu.charts import comparison, device, search

rendered = partial(render, package=__package__)


def of_package(context: Context, file: Path) -> Chart | None:
    if not (ours := device.describe(file)):
        return None
    cycles, capacity = ours["modelled_cycles"], ours["memory"]["capacity"]
    figures = {
        f"modelled cycles, {ours['milliseconds']:.2f} ms at 1.5 GHz": f"{cycles:,}",
        f"of {capacity:,} B on the fullest of {ours['tiles']:,} tiles": f"{ours['peak_tile_bytes']:,} B",
        "of weights": do_filesizeformat(ours["weight_bytes"]),
    }
    sections = rendered("device.html", device=ours, search=search.describe(context, cycles))
    return Chart(figures, sections, partial(_against, ours))


def _against(ours: dict[str, Any], base: Path) -> tuple[str, str] | None:
    if not (theirs := device.describe(base)):
        return None
    changes = comparison.describe(theirs, ours)
    return rendered("figures.html", changes=changes), rendered("changes.html", changes=changes)
