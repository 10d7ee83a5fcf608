"""Has the loader put weights where they are used, so that no run need send them. This takes spare memory."""

from typing import NamedTuple

from attrs import evolve

from ipubuild.ipu.chip.chip import APERTURE, APERTURE_END, ceil_div
from ipubuild.ipu.chip.formats import panel_width
from ipubuild.ipu.compiler.capacity import USUAL_ROOM
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.mid.ir import Copy, Mid, Origin, Value
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.plan.choices import Choices
from ipubuild.ipu.compiler.plan.recipe import Site
from ipubuild.ipu.compiler.plan.refine.balance import balance
from ipubuild.ipu.compiler.plan.setting import Setting

_LEAST = 48 * 1024  # A plan with fewer bytes to spare may need them all, for holes between its buffers.
_MOST = 256 * 1024  # Beyond this, products' weights would not all lie in interleaved memory.


class _Offer(NamedTuple):
    """A copy that repeats a row is the dearest for its size, as it sends each row alone."""

    is_plain: bool
    size: int
    site: str
    origin: Origin


def keep(mid: Mid, choices: Choices, setting: Setting) -> Mid:
    """A copy of a weight becomes a parameter of the same name. The smallest go first, while there is room."""
    values, origins = dict(mid.values), dict(mid.weights)
    spare = _spare(mid, choices) if setting.allowance else 0
    carried = {name for region in mid.regions for pair in region.carried.items() for name in pair}
    copies = {step.site: step for step in mid.steps if isinstance(step, Copy) and step.site not in carried}

    pinned = mid.computed_on()

    def offer(copy: Copy) -> _Offer | None:
        source, *others = copy.operands or [""]
        if others or source not in origins or not (origin := _origin(copy, origins[source], values)):
            return None
        value, is_dear = values[copy.site], origin.repeats and not origins[source].repeats
        # What no kernel reads will be moved to where there is room.
        size = value.size * values[source].count * (mid.tiles if copy.site in pinned else value.layout.owners)
        return _Offer(not is_dear, ceil_div(size, mid.tiles), copy.site, origin)

    offers = sorted(filter(None, map(offer, copies.values())))
    while offers:
        _, size, site, origin = offers.pop(0)
        source, value, named = values[copies[site].operands[0]], values[site], Site.of(site)
        is_named = choices.names_site(named.operation, *named.role)
        # A home that is the whole device in any order, as a tile mapping gives, asks for nothing.
        home = choices.asked.get(("owners", "inputs", source.operation), OwnerMap())
        is_named |= home.rotation > 0 or home.size(mid.tiles) < mid.tiles
        if choices.rewrite(("resident", site), value.operation, size <= spare, size <= spare and is_named):
            spare -= size
            values[site], origins[site] = evolve(value, role="parameter", count=source.count), origin
            further = (offer(copy) for copy in copies.values() if site in copy.operands)
            offers = sorted([*offers, *filter(None, further)])
    kept = mid.rewritten(
        lambda region: evolve(
            region, body=tuple(s for s in region.body if s.site not in origins or not s.results)
        )
    )
    readers = kept.readers()
    # The loader's tables must reach the end of every stored matrix, so some that nothing reads may stay.
    ends = {_end(origins[name], values[name]) for name in origins if readers[name]}
    unread = {
        name
        for name in origins
        if not readers[name] and (name not in mid.weights or _end(origins[name], values[name]) in ends)
    }
    return evolve(
        kept,
        values={name: value for name, value in values.items() if name not in unread},
        weights={name: origin for name, origin in origins.items() if name not in unread},
    )


def _spare(mid: Mid, choices: Choices) -> int:
    spare = USUAL_ROOM + APERTURE_END - APERTURE - int(memory(balance(mid, choices)).max())
    return min(spare, _MOST) if spare >= _LEAST else 0


def _end(origin: Origin, value: Value) -> tuple[object, int, int]:
    """A stored matrix, with the row and the column at which this part of it stops."""
    _, rows, columns = value.layout.shape
    return origin.arrays, origin.row + (1 if origin.repeats else rows), origin.column + columns


def _origin(copy: Copy, source: Origin, values: dict[str, Value]) -> Origin | None:
    """That of a copy which is filled by one block of whole panels of its source, or by one row of those."""
    ((name, windows),) = copy.windows.items()
    source_row, source_column, _, _, rows, columns = windows.table
    (groups, height, width), grain = values[copy.site].layout.shape, panel_width(values[name].precision)
    first = int(source_column[0])
    is_whole = (
        groups == 1 and rows.sum() == height and (columns == width).all() and (source_column == first).all()
    )
    ends_panel = width % grain == 0 or first + width == values[name].layout.shape[2]
    if not (is_whole and first % grain == 0 and ends_panel):
        return None
    if len(rows) == 1:
        return evolve(
            source, row=source.row + int(source_row[0]) * (not source.repeats), column=source.column + first
        )
    return evolve(source, column=source.column + first, repeats=True) if source.height == 1 else None
