"""A package's costs, sorted by operation or grouped by module. Each row is a dict, ready for JSON."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from attrs import frozen

from ipubuild.ipu.package import modules
from ipubuild.ipu.package.billing import Billing, Cost, apportioned
from ipubuild.ipu.package.modules import Module
from ipubuild.ipu.package.operations import Operation
from ipubuild.ipu.package.program import Package

Row = dict[str, Any]
_DEEPEST = 32  # Modules below this level are counted with their parents.


@frozen
class Entry:
    """`label` is the name, after the module if the name would hide that. A mere port has no `runs`."""

    name: str
    label: str
    operator: str
    module: Module
    runs: int
    cost: Cost


def entries(package: Package) -> list[Entry]:
    """Lists the operations that have steps or ports, in the order that they start."""
    billing, costs = Billing(package), defaultdict[str, Cost](Cost)
    loops = {block.name: block for block in package.program.blocks if block.name}
    blocks = {}
    for name, block, cost in chain(billing.steps(), billing.products()):
        costs[name] += cost
        blocks[name] = loops.get(name, block)
    for name, cost in billing.ports():
        costs[name] += cost
    recorded, found = {each.name: each for each in package.operations}, []
    for name, cost in costs.items():
        operation = recorded.get(name, Operation(name, ""))
        loop, runs = (blocks[name].name, blocks[name].count) if name in blocks else ("", 0)
        module = operation.module or modules.of_name(name, loop, runs)
        label = name if modules.is_spelled_by(operation.module, name) else f"{'/'.join(module)} ({name})"
        found.append(Entry(name, label, operation.operator, module[:_DEEPEST], runs, cost))
    return found


def total(found: Iterable[Entry]) -> Cost:
    return sum((each.cost for each in found), Cost())


def by_operation(found: Sequence[Entry], most: int | None = None) -> list[Row]:
    """Lists the `most` dearest operations, and then the rest in one row."""
    ordered = sorted(found, key=lambda each: -each.cost.cycles)
    kept = ordered if most is None or len(ordered) <= most + 1 else ordered[:most]
    rows = [
        {"name": each.name, "label": each.label, "operator": each.operator, "module": "/".join(each.module)}
        | {"runs": each.runs, **figures(each.cost)}
        for each in kept
    ]
    if rest := ordered[len(kept) :]:
        rows.append({"label": f"({len(rest):,} more)", **figures(total(rest))})
    return _with_shares(rows, 1000)


def by_module(found: Sequence[Entry], least: float = 0) -> list[Row]:
    """Lists a tree of modules, each before its parts, which add up to it.

    Those with less than the share `least` of all cycles are not divided, and share a row with their like.
    """
    return list(_parts(found, (), 0, 1000, least * total(found).cycles))


def _parts(found: Sequence[Entry], module: Module, depth: int, tenths: int, least: float) -> Iterator[Row]:
    """Yields the rows below `module`. A row in brackets has its own operations, or its small modules."""
    inner: dict[str, list[Entry]] = defaultdict(list)
    own: list[Entry] = []
    for each in found:
        (inner[each.module[len(module)]] if len(each.module) > len(module) else own).append(each)
    small = [group for group in inner.values() if total(group).cycles < least]
    small = small if len(small) > 1 else []
    groups = [own] if own else []
    groups += [group for group in inner.values() if not small or total(group).cycles >= least]
    if module and not groups:  # One row for all its parts would say nothing.
        return
    groups.sort(key=lambda group: -total(group).cycles)
    rows: list[Row] = []
    for group in groups:
        path = modules.common(each.module for each in group)
        operators = ", ".join(dict.fromkeys(each.operator or "itself" for each in group))
        rows.append({"label": "/".join(path[len(module) :]) or f"({operators})", "module": "/".join(path)})
    if small:
        groups.append([*chain(*small)])
        rows.append({"label": f"({len(small):,} more)", "module": "/".join(module)})
    rows = [row | {"depth": depth} | figures(total(group)) for row, group in zip(rows, groups, strict=True)]
    for row, group in zip(_with_shares(rows, tenths), groups, strict=True):
        yield row
        path = modules.common(each.module for each in group)
        if path != module and row["cycles"] >= least and any(each.module != path for each in group):
            yield from _parts(group, path, depth + 1, round(10 * row["percent"]), least)


def _with_shares(rows: Sequence[Row], tenths: int) -> list[Row]:
    """Divides so many tenths of a percent among the rows, so that even their rounded shares add up."""
    shares = apportioned(tenths, [row["cycles"] for row in rows])
    return [row | {"percent": share / 10} for row, share in zip(rows, shares, strict=True)]


def figures(cost: Cost) -> Row:
    return {
        "cycles": cost.cycles,
        "compute": cost.compute,
        "exchange": cost.exchange,
        "macs": cost.macs,
        "peak_use": cost.peak_use,
        "host_bytes": cost.host_bytes,
    }
