"""Rotates the parameters within their homes, so that tiles fill evenly."""

import numpy as np
from attrs import evolve

from ipubuild.ipu.compiler.capacity import TENSOR_BYTES, NoRoom, Shortage
from ipubuild.ipu.compiler.mid.ir import Mid, Value
from ipubuild.ipu.compiler.plan.choices import Choices

_OFFSETS = 128


def balance(mid: Mid, choices: Choices) -> Mid:
    """A buffer has one address on all its tiles, so it lies on top of the fullest of them.

    A parameter that a kernel reads where it lies cannot move.
    """
    sizes = {name: _bytes(value) for name, value in mid.values.items() if value.role == "parameter"}
    offsets = np.unique(np.arange(_OFFSETS) * mid.tiles // _OFFSETS)
    heights, values = np.zeros(mid.tiles, np.int64), dict(mid.values)
    pinned = mid.computed_on()
    for name in sorted(sizes, key=lambda name: (name not in pinned, -sizes[name], name)):
        owners, turns = values[name].owners, offsets[:1] if name in pinned else offsets
        home = owners.tiles(owners.size(mid.tiles), mid.tiles)
        tiles = home.take(np.add.outer(turns, np.arange(values[name].layout.owners)), mode="wrap")
        best = int(heights[tiles].max(axis=1).argmin())
        heights[tiles[best]] = heights[tiles[best]].max() + sizes[name]
        values[name] = evolve(values[name], owners=owners.rotated(int(turns[best]), mid.tiles))
    return evolve(mid, values=values)


def check_room(mid: Mid) -> None:
    """Refuses at once what placement would refuse after the weights had been packed."""
    parameters = {name: value for name, value in mid.values.items() if value.role == "parameter"}
    tiles = {name: value.owners.tiles(value.layout.owners, mid.tiles) for name, value in parameters.items()}
    load = np.zeros(mid.tiles, np.int64)
    for name, value in parameters.items():
        load[tiles[name]] += _bytes(value)
    if load[tile := int(load.argmax())] > TENSOR_BYTES:
        shares = {name: _bytes(value) for name, value in parameters.items() if tile in tiles[name]}
        operation = parameters[max(shares, key=shares.__getitem__)].operation
        detail = "That is the weights alone."
        raise NoRoom(Shortage("weights", operation, tile, int(load[tile]), TENSOR_BYTES, detail, shares))


def _bytes(value: Value) -> int:
    return value.size * value.count
