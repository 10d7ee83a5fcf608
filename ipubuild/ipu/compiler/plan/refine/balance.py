"""Rotates the parameters within their homes, so that tiles fill evenly."""

import numpy as np
from attrs import evolve

from ipubuild.ipu.compiler.capacity import TENSOR_BYTES, NoRoom, Shortage
from ipubuild.ipu.compiler.mid.ir import Mid, Value
from ipubuild.ipu.compiler.plan.choices import Choices
from ipubuild.ipu.compiler.remembering import remembered

_OFFSETS = 128


def balance(mid: Mid, choices: Choices) -> Mid:
    """A buffer has one address on all its tiles, so it lies on top of the fullest of them.

    A parameter that a kernel reads where it lies cannot move.
    """
    sizes = {name: _bytes(value) for name, value in mid.values.items() if value.role == "parameter"}
    pinned = mid.computed_on()
    names = sorted(sizes, key=lambda name: (name not in pinned, -sizes[name], name))
    rotated = _rotated([(mid.values[name], name in pinned) for name in names], mid.tiles)
    return evolve(mid, values=mid.values | dict(zip(names, rotated, strict=True)))


@remembered
def _rotated(parameters: list[tuple[Value, bool]], device: int) -> list[Value]:
    """Each in turn goes where the tiles are least full, unless it is pinned."""
    offsets = np.unique(np.arange(_OFFSETS) * device // _OFFSETS)
    heights, rotated = np.zeros(device, np.int64), []
    for value, is_pinned in parameters:
        home = value.owners.tiles(value.owners.size(device), device)
        turns = offsets[:1] if is_pinned else offsets
        twice = np.tile(home, 2)  # So that each rotation's tiles are one slice.
        starts, owners = turns % len(home), value.layout.owners
        fullest = np.maximum.reduceat(heights[twice], np.column_stack([starts, starts + owners]).ravel())[::2]
        best = fullest.argmin()
        heights[twice[starts[best] : starts[best] + owners]] = fullest[best] + _bytes(value)
        rotated.append(value.on(value.owners.rotated(int(turns[best]), device)))
    return rotated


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
