"""Checks that a mid program's values exist when read, fit their owners, and meet where they are used."""

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.chip.formats import Precision, panel_width
from ipubuild.ipu.chip.kernels import gemm
from ipubuild.ipu.compiler.mid.ir import Compute, Copy, Mid, Value, Windows
from ipubuild.ipu.compiler.mid.layout import Layout
from ipubuild.ipu.compiler.mid.storage import bind
from ipubuild.ipu.compiler.remembering import remembered


def verify(mid: Mid, verified: Mid | None = None) -> None:
    """Checks what holds after every pass. It skips the values and copies that `verified` has too."""
    known = verified.values if verified else {}
    new = {name: value for name, value in mid.values.items() if value is not known.get(name)}
    changed = {name for name, value in new.items() if _form(value) != _form(known.get(name))}
    sound = {id(step) for step in verified.steps} if verified else set()
    for name, value in new.items():
        fault = value.owners.fault(value.layout.owners, mid.tiles)
        _require(fault is None, name, f"its owner map does not serve: {fault}")
        if name in changed:
            _cuts(name, value.layout, value.precision)
    ready = {name for name, value in mid.values.items() if value.role != "transient"}
    for region in mid.regions:
        outer = set(ready)
        for step in region.body:
            for operand in step.operands:
                _require(operand in ready, step.site, f"it reads {operand}, which is not made before it")
            if isinstance(step, Copy) and (id(step) not in sound or changed & {step.site, *step.operands}):
                _copy(mid, step)
            for result in step.results:
                _require(result not in ready, result, "the site is used twice")
                ready.add(result)
                root = bind(mid.values, result).root
                _require(root in ready, result, f"its storage {root} is not made before it")
                _require(mid.values[root].role != "parameter", result, f"it overwrites the parameter {root}")
        for variable, yielded in region.carried.items():
            same = mid.values[yielded].layout == mid.values[variable].layout
            _require(same and yielded in ready, yielded, f"it is not yielded into {variable}")
        if region.name:
            ready = outer


def verify_complete(mid: Mid) -> None:
    """Checks what only the last passes bring about: calls have their operands, and loops their yields."""
    for step in mid.steps:
        if isinstance(step, Compute):
            _compute(mid, step)
    for region in mid.regions:
        for variable, yielded in region.carried.items():
            same = bind(mid.values, yielded) == bind(mid.values, variable)
            _require(same, yielded, f"it is not yielded into {variable}")


def _form(value: Value | None) -> object:
    """All that the checks of a copy depend on."""
    return value and (value.layout, value.precision, value.scale, value.alias, value.shift)


@remembered
def _cuts(name: str, layout: Layout, precision: Precision) -> None:
    for cuts in (layout.rows, layout.columns):
        _require(cuts[0] == 0 and np.diff(cuts).min() > 0, name, "it has an empty shard")
    inside = any(edge % panel_width(precision) for edge in layout.columns[:-1])
    _require(not inside, name, "it is cut inside a panel")


def _copy(mid: Mid, copy: Copy) -> None:
    result = mid.values[copy.site]
    for name, windows in copy.windows.items():
        source = mid.values[name]
        same = (source.precision, source.scale) == (result.precision, result.scale)
        _require(same, copy.site, f"a copy cannot change the format of {name}")
        # Workers take a launch's rows in no fixed order, so no copy may write where it reads.
        read, written = ((0, each.size) for each in (source, result))
        hazard = bind(mid.values, name).overlaps(read, bind(mid.values, copy.site), written)
        _require(not hazard, copy.site, f"it overlaps its source {name}")
        _windows(copy.site, windows, source.layout, result.layout)


@remembered
def _windows(site: str, windows: Windows, source: Layout, result: Layout) -> None:
    source_row, source_column, row, column, rows, columns = table = windows.table
    fits = _inside(source, source_row, source_column, rows, columns) & _inside(
        result, row, column, rows, columns
    )
    _require(fits.all(), site, f"the window {table[:, fits.argmin()].tolist()} leaves a matrix")


def _inside(layout: Layout, row: Ints, column: Ints, rows: Ints, columns: Ints) -> Ints:
    groups, height, width = layout.shape
    is_sound = (row >= 0) & (column >= 0) & (rows > 0) & (columns > 0)
    inside: Ints = is_sound & (row + rows <= groups * height) & (column + columns <= width)
    return inside


def _compute(mid: Mid, compute: Compute) -> None:
    values = [mid.values[name] for name in (*compute.operands, *compute.results)]
    tiles = [value.owners.tiles(value.layout.owners, mid.tiles) for value in values]
    _require(all(np.array_equal(tiles[0], other) for other in tiles), compute.site, "its operands are apart")
    if compute.kernel.kind == "gemm":
        formats = {(gemm(value.precision).reads, value.scale) for value in values[:2]}
        _require(formats == {(compute.kernel.reads, values[0].scale)}, compute.site, "its formats differ")
    elif compute.kernel.kind in ("elementwise", "norm"):
        for value, (name, extent) in zip(
            values, (*compute.kernel.reads, *compute.kernel.writes), strict=True
        ):
            _require(f"{value.precision}(" in extent, compute.site, f"its {name} is in {value.precision}")


def _require(holds: object, name: str, complaint: str) -> None:
    if not holds:
        raise BuildError(f"{name}: {complaint}")
