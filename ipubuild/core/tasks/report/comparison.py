"""`base=B`: a build beside its base."""

from collections.abc import Mapping
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.checks import bases, compare, lock
from ipubuild.core.tasks.checks.products import Products
from ipubuild.core.tasks.checks.rebuild.revision import Revision
from ipubuild.core.tasks.context import Context
from ipubuild.ipu.charts import device

_FIGURES = {
    "modelled_cycles": "modelled cycles",
    "peak_tile_bytes": "bytes on the fullest tile",
    "weight_bytes": "bytes of weights",
    "code_bytes": "bytes of code",
}
_IDLE = {"compute": 0, "exchange": 0}


def describe(
    context: Context, name: str, products: Products, ours: Mapping[str, Any] | None
) -> dict[str, Any]:
    """`ours` describes the package, if the target has one."""
    with bases.opened(context, name) as base:
        built = bases.build_of(context, base, products)
        outcome = compare.of_files(products, built.files)
        digests = {file: sides["base"] for file, sides in outcome.facts["files"].items() if sides["base"]}
        found = {
            "commit": base.commit if isinstance(base, Revision) else None,
            "digests": digests,
            "is_identical": not outcome.is_bad,
            "differences": "\n".join(outcome.details),
            "stages": _stages(context, products, built, digests) if outcome.is_bad or built.rows else {},
            "doubt": _doubt(context, products, base, digests),
            "package": None,
        }
        if ours and (file := built.files.get(device.package_name(products.target))):
            if theirs := device.describe(file):
                found["package"] = _packages(theirs, ours)
            elif isinstance(base, Path):
                raise BuildError(f"{name} holds no package that can be read.\n{found['differences']}")
        return found


def _stages(
    context: Context, products: Products, built: bases.Build, digests: dict[str, str]
) -> dict[str, str] | None:
    """Each stage whose output changed, and why. Saved files know no stages, but their lock does."""
    if built.rows is None:
        where = lock.file_of(context, products.target)
        if not (locked := lock.found_at(context.root / where)) or not locked.holds(digests):
            return None
        return dict.fromkeys(lock.changed_stages(locked, products), f"its digest is not that in {where}")
    ours = {done.stage.name for done in products.results}
    changed = bases.changed_stages(products, built.rows, context.cache.store)
    gone = [name for name, row in built.rows.items() if name not in ours and "passed" not in row]
    changed |= dict.fromkeys(gone, "only the base has it")
    return {name.removeprefix(f"{products.target.name}/"): why for name, why in changed.items()}


def _doubt(context: Context, products: Products, base: Path | Revision, digests: dict[str, str]) -> str:
    """A revision is built with today's tools, so after an upgrade it is not what was reviewed then."""
    where = lock.file_of(context, products.target)
    locked = lock.found_at(base.root / where) if isinstance(base, Revision) else None
    if not locked or locked.holds(digests):
        return ""
    return (
        f"Built here, the base does not match its own {where}. Either that lock was out of date, or "
        "ipubuild or a tool has changed since. To see such a change, give saved files as the base."
    )


def _packages(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    peaks = list(zip_longest(theirs["memory"]["peaks"], ours["memory"]["peaks"], fillvalue=0))
    return {
        "figures": [
            {"name": words, "base": theirs[key], "now": ours[key]} for key, words in _FIGURES.items()
        ],
        "operations": _operations(theirs["cycles_by_operation"], ours["cycles_by_operation"]),
        "peak_changes": [now - base for base, now in peaks],
        "tiles": _tiles(peaks),
    }


def _operations(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The largest change comes first. An operation that one side lacks has None there."""
    rows = []
    for name in {**ours, **theirs}:
        base, now = theirs.get(name), ours.get(name)
        changes = {kind: (now or _IDLE)[kind] - (base or _IDLE)[kind] for kind in _IDLE}
        totals = {"base": base and sum(base.values()), "now": now and sum(now.values())}
        rows.append(
            {"name": name, "change": sum(changes.values()), "is_same": base == now} | changes | totals
        )
    return sorted(rows, key=lambda row: (row["is_same"], -abs(row["change"]), -(row["now"] or 0)))


def _tiles(peaks: list[tuple[int, int]]) -> list[dict[str, int]]:
    """Runs of tiles whose peaks changed alike, the largest change first."""
    rows = []
    for (base, now), run in groupby(range(len(peaks)), peaks.__getitem__):
        tiles = list(run)
        if base != now:
            rows.append({"first": tiles[0], "last": tiles[-1], "base": base, "now": now})
    return sorted(rows, key=lambda row: (-abs(row["now"] - row["base"]), -row["now"]))
