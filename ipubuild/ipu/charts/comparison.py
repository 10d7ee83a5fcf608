"""What changed between two packages, for the report."""

from collections.abc import Mapping
from itertools import groupby, zip_longest
from typing import Any

_FIGURES = {
    "modelled_cycles": "modelled cycles",
    "peak_tile_bytes": "bytes on the fullest tile",
    "weight_bytes": "bytes of weights",
    "code_bytes": "bytes of code",
}
_IDLE = {"compute": 0, "exchange": 0}


def describe(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    peaks = list(zip_longest(theirs["memory"]["peaks"], ours["memory"]["peaks"], fillvalue=0))
    return {
        "figures": [{"name": name, "base": theirs[key], "now": ours[key]} for key, name in _FIGURES.items()],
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
