"""Says how figures and bytes have changed, in the same words for every kind of file."""

import math
import mmap
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path

from ipubuild.core.errors import and_more

MOST_FIGURES = 24
_BLOCK = 1 << 16
BySource = dict[str, dict[str, float]]  # Figures: for each stage or delivered file, by name.


def contents(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if path.stat().st_size else b"")


def exact(value: float) -> Decimal:
    """Returns the number as it is written, so that 0.999 less 0.001 is 0.998."""
    return Decimal(str(value))


def relative(a: float, b: float) -> float:
    """Returns the size of a change, by which to sort it."""
    return abs(b / a - 1) if a else math.inf


def share(a: float, b: float) -> str:
    """Such as `+1.50%`. A change that would round to nothing gets more digits."""
    percent = 100 * (exact(b) - exact(a)) / abs(exact(a))
    return f"{percent:+,.{max(2, -percent.adjusted()) if percent else 2}f}%"


def moved(a: float, b: float) -> str:
    if a == b:
        return f"{a:,}, unchanged"
    return f"{a:,} -> {b:,} ({exact(b) - exact(a):+,f}{f', {share(a, b)}' if a else ''})"


def against(before: float | None, value: float) -> str:
    """For a table's cell, beside the value."""
    if before is None or before == value:
        return "" if before is None else "the same"
    return f"{share(before, value)} from {before:,}" if before else "from 0"


def of_figure(name: str, source: str, a: float, b: float) -> str:
    return f"{name} of {source}: {moved(a, b)}"


def of_figures(a: Mapping[str, float], b: Mapping[str, float]) -> Iterator[str]:
    """For one file's."""
    return (f"{name.replace('_', ' ')}: {moved(a[name], b[name])}" for name in a if name in b)


def of_sources(a: BySource, b: BySource) -> list[str]:
    """Returns a line for each figure that moved, the largest share first, or that came or went."""
    old, new = (
        {(name, source): each[source][name] for source in each for name in each[source]} for each in (a, b)
    )
    pairs = [(*key, old[key], new[key]) for key in new if old.get(key, new[key]) != new[key]]
    pairs.sort(key=lambda each: -relative(each[2], each[3]))
    lines = [of_figure(*each) for each in pairs]
    for ours, theirs, word in (new, old, "new"), (old, new, "gone"):
        lines += [
            f"{key[0]} of {key[1]}: {value:,}, {word}" for key, value in ours.items() if key not in theirs
        ]
    return [*lines[:MOST_FIGURES], *and_more(lines, MOST_FIGURES, "figures")]


def of_bytes(a: memoryview, b: memoryview) -> str:
    first = first_difference(a, b)
    if len(a) != len(b):
        return f"{len(a):,} -> {len(b):,} bytes, which first differ at offset {first:,}"
    count = sum(len(block) - block.count(0) for _, block in _differences(a, b))
    where = f"offset {first:,} ({a[first]:#04x} -> {b[first]:#04x})"
    return f"{count:,} of {len(a):,} bytes differ, first at {where}"


def first_difference(a: memoryview, b: memoryview) -> int:
    offsets = (start + len(block) - len(block.lstrip(b"\0")) for start, block in _differences(a, b))
    return next(offsets, min(len(a), len(b)))


def _differences(a: memoryview, b: memoryview) -> Iterator[tuple[int, bytes]]:
    """Yields the offset of each block that differs, and the exclusive or of its two sides."""
    common = min(len(a), len(b))
    for start in range(0, common, _BLOCK):
        x, y = (bytes(side[start : min(common, start + _BLOCK)]) for side in (a, b))
        if x != y:
            yield start, (int.from_bytes(x) ^ int.from_bytes(y)).to_bytes(len(x))
