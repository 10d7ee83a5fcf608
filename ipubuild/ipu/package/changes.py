"""What differs between two packages, section by section, and on which tiles."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from attrs import asdict, frozen
from blake3 import blake3

from ipubuild.core import codec
from ipubuild.core.changes import of_bytes
from ipubuild.ipu.chip.calls import Kernel
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.package.operations import Operation
from ipubuild.ipu.package.program import Calls, Package, Phase, Port, Program, Step, Symbol
from ipubuild.ipu.package.receives import receives, sends

T = TypeVar("T")
_NO_TILES = np.zeros(0, np.int64)


@frozen
class Change:
    name: str
    what: str
    tiles: Ints = _NO_TILES


def of_programs(a: Program, b: Program) -> dict[str, list[Change]]:
    ours, theirs = _steps(a), _steps(b)

    def of_kind(kind: type, compare: Callable[[str, Any, Any], Iterator[Change]]) -> list[Change]:
        sides = ({name: s for name, s in side.items() if isinstance(s, kind)} for side in (ours, theirs))
        return _paired(next(sides), next(sides), compare)

    symbols = [{symbol.name: symbol for symbol in side.symbols} for side in (a, b)]
    loads = [{scatter.name: scatter for scatter in side.weights} for side in (a, b)]
    layout = _scalars(_layout(a), _layout(b))
    return {
        "layout": [*layout, *_order("steps", ours, theirs), *_order("symbols", *symbols)],
        "symbols": _paired(symbols[0], symbols[1], _table),
        "ports": of_kind(Port, _table),
        "calls": of_kind(Calls, _table),
        "exchange phases": of_kind(Phase, _phase),
        "load tables": _paired(loads[0], loads[1], _table),
    }


def of_packages(a: Package, b: Package) -> dict[str, list[Change]]:
    code = list(_kernels(a.kernels, b.kernels)) if a.kernels and b.kernels else []
    if a.code != b.code and not code:
        code.append(Change("kernels", of_bytes(memoryview(a.code), memoryview(b.code))))
    tensors, loaded = [], a.program.loaded() | b.program.loaded()
    for name in sorted(a.weights.keys() | b.weights.keys()):
        blobs = a.weights.get(name, _NO_TILES), b.weights.get(name, _NO_TILES)
        if not np.array_equal(*blobs):
            tensors += _paired(_tensors(a, name), _tensors(b, name), _tensor)
            if name not in loaded:
                tensors.append(Change(f"the host's {name}", of_bytes(blobs[0].data, blobs[1].data)))
    preparation = list(_scalars(a.preparation, b.preparation))
    sections = of_programs(a.program, b.program)
    sections["layout"] += _operations(a.operations, b.operations)
    return {"code": code, **sections, "tensors": tensors, "preparation": preparation}


def _operations(a: Sequence[Operation], b: Sequence[Operation]) -> Iterator[Change]:
    """Compares the records of the operations that both have. The steps show any that only one has."""
    earlier = {each.name: each for each in a}
    for each in b:
        for change in _scalars(asdict(earlier.get(each.name, each)), asdict(each)):
            yield Change(f"{change.name} of {each.name}", change.what)


def _kernels(a: Mapping[str, str], b: Mapping[str, str]) -> Iterator[Change]:
    for name in sorted(a.keys() | b.keys()):
        if a.get(name) != b.get(name):
            what = "removed" if name not in b else "its code differs" if name in a else "added"
            yield Change(f"kernel {name}", what)


def tile_ranges(tiles: Ints, most: int = 4) -> str:
    """Such as `6 tiles (0-4, 9)`, given them in order."""
    if len(tiles) == 1:
        return f"tile {tiles[0]}"
    runs = np.split(tiles, np.flatnonzero(np.diff(tiles) != 1) + 1)
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:most]]
    return f"{len(tiles):,} tiles ({', '.join(words)}{', ...' if len(runs) > most else ''})"


def _layout(program: Program) -> dict[str, Any]:
    loops = {f"iterations of {block.name}": block.count for block in program.blocks if block.name}
    fields, host = asdict(program, recurse=False), program.host
    inputs = {f"input {each.name}": f"{each.type or each.kind} {list(each.shape)}" for each in host.inputs}
    lookups = {f"lookup {each.name}": blake3(codec.encode(each)).hexdigest(4) for each in host.lookups}
    steps = {f"host step {step.name}": str(step) for step in (*host.steps, *host.ending.steps)}
    steps |= {f"output {name}": value for name, value in host.ending.outputs}
    numbers = {name: value for name, value in fields.items() if isinstance(value, int)}
    return numbers | loops | inputs | steps | lookups


def _order(what: str, a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[Change]:
    pairs = zip((name for name in a if name in b), (name for name in b if name in a), strict=True)
    if moved := next(((x, y) for x, y in pairs if x != y), None):
        yield Change(f"order of {what}", f"{moved[1]} now comes before {moved[0]}")


def _steps(program: Program) -> dict[str, Step]:
    """By site, so that a step that was inserted leaves the others paired."""
    steps, seen = {}, Counter[str]()
    for step in program.steps:
        name = f"{step.direction} {step.name}" if isinstance(step, Port) else step.site
        seen[name] += 1
        steps[name if seen[name] == 1 else f"{name} #{seen[name]}"] = step
    return steps


def _paired(
    a: Mapping[str, T], b: Mapping[str, T], compare: Callable[[str, T, T], Iterator[Change]]
) -> list[Change]:
    changes: list[Change] = []
    for name in {**b, **a}:
        if name in a and name in b:
            changes += compare(name, a[name], b[name])
        else:
            side: Any = a.get(name, b.get(name))
            tables = (sends(side), receives(side)) if isinstance(side, Phase) else (side,)
            tiles = np.unique(np.concatenate([table.tile for table in tables]))
            changes.append(Change(name, "removed" if name in a else "added", tiles))
    return changes


def _shown(name: str, value: Any) -> str:
    is_address = type(value) is int and (name.endswith("address") or name == "table_end")
    if isinstance(value, Kernel):
        return f"{value.name} at {value.cycles} cycles"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes #{blake3(value).hexdigest(4)}"
    if name == "addresses":
        return f"[{', '.join(map(hex, value))}]"
    return hex(value) if is_address else str(value)


def _scalars(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[Change]:
    for name in {**a, **b}:
        if not isinstance(a.get(name), np.ndarray) and a.get(name) != b.get(name):
            yield Change(name, f"{_shown(name, a.get(name))} -> {_shown(name, b.get(name))}")


def _phase(name: str, a: Phase, b: Phase) -> Iterator[Change]:
    if codec.encode(a) == codec.encode(b):
        return
    found = [*_table("sends", sends(a), sends(b)), *_table("receives", receives(a), receives(b))]
    if found:
        tiles = np.unique(np.concatenate([change.tiles for change in found]))
        yield Change(name, "; ".join(f"{change.name}: {change.what}" for change in found), tiles)


def _table(name: str, a: Any, b: Any) -> Iterator[Change]:
    """Compares two tables that have a `tile` column: their settings, and each tile's rows in order."""
    ours, theirs = asdict(a, recurse=False), asdict(b, recurse=False)
    labels = {"first": "first step", "last": "last step"}
    words = [f"{labels.get(each.name, each.name)} {each.what}" for each in _scalars(ours, theirs)]
    columns = [field for field, column in ours.items() if isinstance(column, np.ndarray)]
    tiles = np.union1d(a.tile, b.tile) if words else _NO_TILES
    if not all(np.array_equal(ours[field], theirs[field]) for field in columns):
        unequal = _unequal_tiles(*({field: side[field] for field in columns} for side in (ours, theirs)))
        tiles = np.union1d(tiles, unequal)
        if not len(unequal):
            words.append("the same rows in another order")
        elif isinstance(a, Symbol):
            words.append(f"was on {tile_ranges(np.unique(a.tile))}, is on {tile_ranges(np.unique(b.tile))}")
        else:
            rows = (
                {f: side[f][side["tile"] == unequal[0]].tolist() for f in columns} for side in (ours, theirs)
            )
            words.append(f"on tile {unequal[0]}, {_first_row(*rows)}")
    if words:
        yield Change(name, ", ".join(words), tiles)


def _unequal_tiles(a: dict[str, Ints], b: dict[str, Ints]) -> Ints:
    length = max(a["tile"].max(), b["tile"].max()) + 1
    unequal = np.bincount(a["tile"], minlength=length) != np.bincount(b["tile"], minlength=length)
    orders = (np.argsort(side["tile"], kind="stable") for side in (a, b))
    ours, theirs = (order[~unequal[side["tile"][order]]] for order, side in zip(orders, (a, b), strict=True))
    for name in a:
        rows: Any = True
        if a[name].shape[1:] == b[name].shape[1:]:
            rows = (a[name][ours] != b[name][theirs]).any(axis=tuple(range(1, a[name].ndim)))
        unequal[a["tile"][ours][rows]] = True
    return np.flatnonzero(unequal)


def _first_row(a: dict[str, list[Any]], b: dict[str, list[Any]]) -> str:
    if len(a["tile"]) != len(b["tile"]):
        return f"{len(a['tile'])} -> {len(b['tile'])} rows"
    row = next(row for row in range(len(a["tile"])) if any(a[name][row] != b[name][row] for name in a))
    cells = _scalars(*({name: column[row] for name, column in side.items()} for side in (a, b)))
    return f"row {row} has {', '.join(f'{cell.name} {cell.what}' for cell in cells)}"


@frozen
class _Tensor:
    """The pieces of a weight blob that are loaded into one symbol."""

    tile: Ints
    address: Ints
    size: Ints
    data: Ints


def _tensors(package: Package, section: str) -> dict[str, _Tensor]:
    shards = [
        shard
        for scatter in package.program.weights
        for iteration, (blob, _) in enumerate(scatter.arrays)
        if blob == section
        for shard in scatter.shards(package.weights, iteration)
    ]
    if not shards:
        return {}
    tile, address, size = np.transpose([(tile, address, runs.size) for tile, address, runs in shards])
    symbols = [symbol for symbol in package.program.symbols if symbol.first == 0]
    owners = np.full(len(shards), len(symbols))
    for index, symbol in enumerate(symbols):
        inside = np.flatnonzero((symbol.address <= address) & (address < symbol.address + symbol.size))
        owners[inside[np.isin(tile[inside], symbol.tile)]] = index
    names = [*(symbol.name for symbol in symbols), "bytes of no symbol"]
    tensors = {}
    for owner in dict.fromkeys(owners.tolist()):
        rows = np.flatnonzero(owners == owner)
        data = np.concatenate([shards[row][2].ravel() for row in rows])
        tensors[f"{names[owner]} in {section}"] = _Tensor(tile[rows], address[rows], size[rows], data)
    return tensors


def _tensor(name: str, a: _Tensor, b: _Tensor) -> Iterator[Change]:
    if not np.array_equal(a.size, b.size):
        sizes = (f"{len(side.data):,} bytes in {len(side.size)} shards" for side in (a, b))
        yield Change(name, f"laid out differently, {' -> '.join(sizes)}", np.union1d(a.tile, b.tile))
    elif (unequal := a.data != b.data).any():
        filled = np.flatnonzero(b.size)
        starts = (np.cumsum(b.size, dtype=np.int64) - b.size)[filled]
        pieces = np.flatnonzero(np.logical_or.reduceat(unequal, starts))
        first, piece = int(unequal.argmax()), filled[pieces[0]]
        where = f"on tile {b.tile[piece]} at {b.address[piece] + first - starts[pieces[0]]:#x}"
        count = f"{np.count_nonzero(unequal):,} of {len(unequal):,} bytes"
        what = f"{count} differ, first {where} ({a.data[first]:#04x} -> {b.data[first]:#04x})"
        yield Change(name, what, np.unique(b.tile[filled[pieces]]))
