"""Gathers the report's parts and writes the page."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ipubuild.core.declare.compiler import Chart, returned
from ipubuild.core.engine.policy import REPORT
from ipubuild.core.errors import BuildError
from ipubuild.core.files import write_atomically
from ipubuild.core.tasks.checks import bases, holding, lock_names
from ipubuild.core.tasks.checks.holding import Row
from ipubuild.core.tasks.checks.outcome import Outcome
from ipubuild.core.tasks.checks.products import Products, has_products
from ipubuild.core.tasks.context import Context
from ipubuild.core.tasks.report import (
    comparison,
    failures,
    figures,
    names,
    provenance,
    stages,
    survey,
    verdicts,
    warned,
)
from ipubuild.core.tasks.report.render import render


def run(context: Context) -> None:
    """The task. It fails if the build does, or the comparison cannot be made, but writes the page first."""
    try:
        context.engine.settle(context.target.outputs, REPORT)
    except BuildError as error:
        after_failure(context, {f"build:{context.target_name}": str(error)})
        raise
    parts = _gather(context, {}, ())
    fault = _compare(context, parts)
    context.say(f"Wrote build/{_write(context, parts)}")
    if fault := fault or "\n".join(failure.text for failure in parts["failures"]):
        raise BuildError(fault)


def after_failure(context: Context, tasks: Mapping[str, str]) -> None:
    """Builds nothing more of the target. `tasks` has the message of each task that failed."""
    parts = _gather(context, tasks, ())
    if fault := _compare(context, parts):
        context.listener.warn(fault)
    context.say(f"Wrote build/{_write(context, parts)}")


def for_gate(context: Context, outcomes: Sequence[Outcome], rows: Sequence[Row]) -> str:
    """Builds nothing, and returns the page's name in build/."""
    return _write(context, _gather(context, {}, outcomes), rows)


def _gather(context: Context, tasks: Mapping[str, str], gated: Sequence[Outcome]) -> dict[str, Any]:
    parts: dict[str, Any] = dict.fromkeys(("survey", "build", "charted", "base", "comparison", "figures"))
    parts |= {"target": context.target_name, "checks": [], "warnings": {}, "base_fault": ""}
    try:
        found = parts["survey"] = survey.take(context)
        parts["checks"] = verdicts.find(context, found, gated)
        parts["failures"] = failures.find(context, found, parts["checks"], tasks)
        parts["warnings"] = warned.find(context.cache, found)
        parts["build"] = stages.describe(context.engine, found, parts["warnings"])
        parts["charted"] = found.products and _charted(context, found.products)
    except BuildError as error:  # Such as a broken rule. An earlier page must not stand for this one.
        parts["failures"] = [failures.Failure(str(context.target_name), str(error))]
    return parts | {"provenance": provenance.describe(context, parts["survey"])}


def _charted(context: Context, products: Products) -> tuple[str, Chart] | None:
    for compiler in context.project.compilers:
        name = f"{products.target.name}{compiler.suffix}"
        if name in products.files and (chart := products.read(name, partial(compiler.chart, context))):
            if not isinstance(chart, Chart):
                raise BuildError(f"{type(compiler).__name__}.chart must return a Chart, or None.")
            returned([dict(chart.figures), chart.sections], tuple[dict[str, Any], str], compiler, "chart")
            return name, chart
    return None


def _status(parts: Mapping[str, Any]) -> str:
    results = {check.result for check in parts["checks"]}
    if parts["failures"] or "failed" in results:
        return "failed"
    if has_products(parts["survey"].target) and not parts["survey"].products:
        return "not built"
    if results != {"passed"} and not parts["survey"].products:
        return "not run"
    if parts["base"] is not None and not parts["comparison"]:
        return "not compared"
    return "passed" if results == {"passed"} else "built"


def _compare(context: Context, parts: dict[str, Any]) -> str:
    """Adds the comparison that `base=` asks for. It returns why the base could not be had, if so."""
    name, found = context.variables.get("base"), parts["survey"]
    if name is None or not found:
        return ""
    parts["base"] = name
    try:
        name = bases.named(context.variables)
        if found.products:
            parts["comparison"] = comparison.describe(context, name, found.products, parts["charted"])
    except (BuildError, OSError) as error:
        parts["base_fault"] = str(error)
    return str(parts["base_fault"])


def _write(context: Context, parts: dict[str, Any], rows: Sequence[Row] | None = None) -> str:
    """The gate gives its figures' `rows`, and has judged them already."""
    if parts["survey"]:
        if rows is None:
            rows = holding.rows(context, context.target, (parts["comparison"] or {}).get("figures", {}))
            parts["checks"] += verdicts.of_figures(context, rows)
        parts["figures"] = figures.describe(context, rows)
    file, variables = names.page_of(context.project, parts["target"], context.variables)
    page = render("page.html", **parts, status=_status(parts), variant=lock_names.words(variables))
    write_atomically(file, page)
    return file.name
