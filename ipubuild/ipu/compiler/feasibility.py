"""Judges a graph's totals against the memory of a rule's tiles, and says which settings would help."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Literal

from attrs import evolve, frozen

from ipubuild.ipu.chip import chip
from ipubuild.ipu.compiler.capacity import TENSOR_BYTES, USUAL_ROOM, NoRoom, Shortage
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.totals import Totals, totals

ROOM = TENSOR_BYTES + chip.APERTURE_END - chip.APERTURE  # With the host's window, which activations borrow.
_WORKING = 3  # Copies of operands and partial sums make activations take about this many times their size.


@frozen
class Settings:
    """What a rule can change. `smaller` says how to shrink the activations, if there is a way."""

    precision: Literal["fp8", "fp16"]
    tiles: int
    smaller: str = ""


def require_room(graph: Graph, settings: Settings | None) -> None:
    """Refuses a graph that no plan could fit. With no settings, it refuses none."""
    if settings and (found := shortage(totals(graph, settings.precision), settings.tiles)):
        raise NoRoom(found, sentence(remedies(graph, settings), graph, settings))


def shortage(least: Totals, tiles: int) -> Shortage | None:
    weights, both = least.weight_bytes, least.weight_bytes + least.activation_bytes
    if weights > tiles * TENSOR_BYTES:
        detail = "That is its weights alone."
        return Shortage("weights", "The model", None, weights, tiles * TENSOR_BYTES, detail, least.weights)
    if both > tiles * ROOM:
        detail = f"That is {weights:,} B of weights, and the activations that must exist together."
        shares = least.weights | least.activations
        return Shortage("values", "The model", None, both, tiles * ROOM, detail, shares)
    return None


def is_roomy(least: Totals, tiles: int) -> bool:
    """Whether the usual code, tables and working space have room too. This is an estimate."""
    return least.weight_bytes * 9 // 8 + _WORKING * least.activation_bytes <= tiles * USUAL_ROOM


def remedies(
    graph: Graph, settings: Settings, confirm: Callable[[Settings], bool] = lambda _: True
) -> list[str]:
    """The least combinations of changes to the rule that leave room.

    `confirm` has the last word on those that keep the graph as it is.
    """
    changes = {
        "more tiles": settings.tiles < chip.TILES,
        'precision = "fp8"': settings.precision != "fp8",
        settings.smaller: bool(settings.smaller),
    }
    tiles, fp8, smaller = changes

    def helps(chosen: Sequence[str]) -> bool:
        changed = Settings(
            "fp8" if fp8 in chosen else settings.precision, chip.TILES if tiles in chosen else settings.tiles
        )
        least = totals(graph, changed.precision)
        if smaller in chosen:
            return is_roomy(evolve(least, activations={}), changed.tiles)
        return is_roomy(least, changed.tiles) and confirm(changed)

    possible = [change for change in changes if changes[change]]
    found: list[tuple[str, ...]] = []
    for count in range(len(possible)):
        for chosen in combinations(possible, count + 1):
            if not any({*each} <= {*chosen} for each in found) and helps(chosen):
                found.append(chosen)
    return [" with ".join(each) for each in found]


def sentence(found: Sequence[str], graph: Graph, settings: Settings) -> str:
    """Offers the remedies. If there are none, it says only as much as the totals prove."""
    if found:
        return f"Try {' or '.join(filter(None, [', '.join(found[:-1]), found[-1]]))}."
    least = totals(graph, "fp8")
    if not (best := shortage(evolve(least, activations={}) if settings.smaller else least, chip.TILES)):
        shrunk = f", with {settings.smaller}" if settings.smaller else ""
        return f"It may be too large for one chip, even in FP8 on all {chip.TILES:,} tiles{shrunk}."
    return (
        f"It is too large for one chip: even in FP8 it needs {best.needed:,} B, "
        f"and all {chip.TILES:,} tiles have {best.available:,} B."
    )
