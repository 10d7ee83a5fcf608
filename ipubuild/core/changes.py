"""Says how figures and bytes have changed, in the same words for every kind of file."""

import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path

_BLOCK = 1 << 16


def contents(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if path.stat().st_size else b"")


def of_figures(a: Mapping[str, int], b: Mapping[str, int]) -> Iterator[str]:
    for name in filter(b.__contains__, a):
        change = b[name] - a[name]
        share = f", {change / a[name]:+.2%}" if a[name] else ""
        ending = f" -> {b[name]:,} ({change:+,}{share})" if change else ", unchanged"
        yield f"{name.replace('_', ' ')}: {a[name]:,}{ending}"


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
