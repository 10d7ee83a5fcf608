"""Writes a profile as the table that `ipubuild inspect` prints."""

from collections.abc import Sequence

from ipubuild.ipu.chip.chip import MACS
from ipubuild.ipu.package import profile
from ipubuild.ipu.package.profile import Entry, Row

_MOST_OPERATIONS = 25
_MOST_MODULES = 40
_CUTS = (0, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)  # Shares of all cycles, below which modules are folded.
_HEADINGS = ["cycles", "share", "compute", "exchange", "peak", "host B"]


def lines(entries: Sequence[Entry], by: str, is_whole: bool) -> list[str]:
    total = profile.figures(profile.total(entries)) | {"percent": 100}
    if by == "module":
        every, headings = profile.by_module(entries), ["module"]
        rows = every if is_whole else _short_tree(entries)
        names = [["  " * row["depth"] + row["label"]] for row in rows]
    else:
        every, headings = profile.by_operation(entries), ["runs", "operator", "operation"]
        rows = every if is_whole else profile.by_operation(entries, _MOST_OPERATIONS)
        names = [[str(row.get("runs") or ""), row.get("operator", ""), row["label"]] for row in rows]
    table = [
        [*_HEADINGS, *headings],
        *([*_figures(row), *name] for row, name in zip(rows, names, strict=True)),
        [*_figures(total), *[""] * (len(headings) - 1), "total"],
    ]
    rates = f"{MACS['fp16']} FP16 or {MACS['fp8']} FP8"
    peak = (
        f"peak: the model's own MACs, without padding, against {rates} on every tile in all of a row's cycles"
    )
    notes = [peak] * bool(total["macs"]) + ["--all shows every row"] * (len(rows) < len(every))
    return [*_aligned(table), *([""] if notes else []), *notes]


def _short_tree(entries: Sequence[Entry]) -> list[Row]:
    """Folds no more modules than it must for the table to fit on a screen."""
    for least in _CUTS:
        if len(rows := profile.by_module(entries, least)) <= _MOST_MODULES:
            break
    return rows


def _figures(row: Row) -> list[str]:
    return [
        f"{row['cycles']:,}",
        f"{row['percent']:.1f}%",
        f"{row['compute']:,}",
        f"{row['exchange']:,}",
        "-" if row["peak_use"] is None else f"{row['peak_use']:.1%}",
        f"{row['host_bytes']:,}" if row["host_bytes"] else "-",
    ]


def _aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """Numbers are aligned to the right, and words to the left."""
    columns = []
    for column in zip(*table, strict=True):
        justify = str.rjust if column[0] in (*_HEADINGS, "runs") else str.ljust
        columns.append([justify(cell, max(map(len, column))) for cell in column])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
