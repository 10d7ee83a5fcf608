"""`ipubuild diff`: how one package file differs from another, summary first."""

import filecmp
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from attrs import evolve

from ipubuild.core.changes import contents, of_bytes, of_figures
from ipubuild.core.errors import BuildError, and_more
from ipubuild.ipu.package import changes, costs
from ipubuild.ipu.package.changes import Change, tile_ranges
from ipubuild.ipu.package.program import Package
from ipubuild.ipu.package.read import read

MOST = 5  # Changes shown in each section.


def diff(a: Path, b: Path, most: int | None = MOST) -> list[str]:
    """Lines that lead from `a` to `b`, and none if their bytes are the same. One may be damaged."""
    packages, faults = [], []
    for path in a, b:
        path.open("rb").close()  # A file that cannot be opened is an error, and no difference.
        try:
            packages.append(read(path))
        except BuildError as error:
            faults.append(str(error))
    if not packages:
        raise BuildError(faults[0])
    if filecmp.cmp(a, b, shallow=False):
        return []
    lines = [*faults]
    if faults:
        lines.append(of_bytes(contents(a), contents(b)))
        if a.stat().st_size != b.stat().st_size:
            return lines
        packages = [_with_weights_of(path, packages[0]) for path in (a, b)]
    else:
        lines += of_figures(*map(figures, packages))
    found = list(sections(changes.of_packages(*packages), most))
    return lines + (found if found or faults else ["The content is equal, and is encoded differently."])


def figures(package: Package) -> dict[str, int]:
    program = package.program
    return {
        "modelled_cycles": costs.modelled_cycles(program),
        "peak_tile_bytes": int(costs.memory(program).max()),
    }


def sections(found: Mapping[str, list[Change]], most: int | None = MOST) -> Iterator[str]:
    """A line for each section, and then the first changes in each."""
    changed = {name: entries for name, entries in found.items() if entries}
    for name, entries in changed.items():
        tiles = np.unique(np.concatenate([entry.tiles for entry in entries]))
        yield f"{name}: {len(entries):,} changed" + (f", on {tile_ranges(tiles)}" if len(tiles) else "")
    if changed and len(changed) < len(found):
        yield f"unchanged: {', '.join(name for name in found if name not in changed)}"
    for name, entries in changed.items():
        yield from ("", name)
        for entry in entries[:most]:
            where = f", {tile_ranges(entry.tiles)}" if len(entry.tiles) else ""
            yield f"  {entry.name}{where}: {entry.what}"
        yield from (f"  {line}" for line in and_more(entries, most or len(entries)))


def _with_weights_of(path: Path, sound: Package) -> Package:
    """Reads a damaged file by the tables of a sound one of the same size, whose weights come last."""
    data = contents(path)
    at, weights = len(data) - sum(map(len, sound.weights.values())), {}
    for name, blob in sorted(sound.weights.items()):
        weights[name] = np.asarray(data[at : at + len(blob)])
        at += len(blob)
    return evolve(sound, weights=weights)
