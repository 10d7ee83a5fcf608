"""What changed between two packages, for the report."""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby, zip_longest
from typing import Any

_FIGURES = {
    "modelled_cycles": "modelled cycles",
    "peak_tile_bytes": "bytes on the fullest tile",
    "reserved": "bytes reserved on every tile",
    "weight_bytes": "bytes of weights",
    "code_bytes": "bytes of code used",
}
_FATES = ("grew", "shrank", "added", "removed", "unchanged")  # In the order that the page lists them.
_IDLE = {"compute": 0, "exchange": 0}


def describe(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    peaks = list(zip_longest(theirs["memory"]["peaks"], ours["memory"]["peaks"], fillvalue=0))
    tiles = [
        {"base": base, "now": now, "change": now - base, "fate": _fate(base, now)} for base, now in peaks
    ]
    counts = Counter(tile["fate"] for tile in tiles)
    return {
        "figures": [{"name": name, "base": theirs[key], "now": ours[key]} for key, name in _FIGURES.items()],
        "operations": _operations(theirs["cycles_by_operation"], ours["cycles_by_operation"]),
        "labels": {each["name"]: each["label"] for side in (theirs, ours) for each in side["operations"]},
        "tiles": tiles,
        "runs": _runs(tiles),
        "fates": {fate: counts[fate] for fate in _FATES if counts[fate]},
        # A tile that only one side has changes by its whole peak, which would make the others look alike.
        "most": max(abs(now - base) for base, now in peaks if base and now),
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


def _fate(base: int, now: int) -> str:
    if not (base and now):
        return "added" if now else "removed"
    return "grew" if now > base else "shrank" if now < base else "unchanged"


def _runs(tiles: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Runs of tiles whose peaks changed alike, by fate, and then the largest change first."""
    rows = []
    for tile, run in groupby(range(len(tiles)), tiles.__getitem__):
        numbers = list(run)
        if tile["change"]:
            rows.append(tile | {"first": numbers[0], "last": numbers[-1]})
    return sorted(rows, key=lambda row: (_FATES.index(row["fate"]), -abs(row["change"]), -row["now"]))
