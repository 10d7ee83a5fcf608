"""Parameters at rest: rotated so that tiles fill evenly, and listed by the blob that will hold them."""

from collections.abc import Mapping
from itertools import count

import numpy as np
from attrs import evolve

from ipubuild.ipu.chip.formats import matrix_bytes
from ipubuild.ipu.compiler.capacity import TENSOR_BYTES, NoRoom, Shortage
from ipubuild.ipu.compiler.graph.ir import Parameter
from ipubuild.ipu.compiler.mid.ir import Mid, Value
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.plan.statics import Static
from ipubuild.ipu.compiler.weights import Home, WeightSet

_OFFSETS = 128
_LARGE = 1 << 20  # Bytes. Packing fewer takes less time than starting a stage.


def balance(mid: Mid) -> Mid:
    """A buffer has one address on all its tiles, so it lies on top of the fullest of them."""
    sizes = {name: _bytes(value) for name, value in mid.values.items() if value.role == "parameter"}
    offsets = np.unique(np.arange(_OFFSETS) * mid.tiles // _OFFSETS)
    heights, values = np.zeros(mid.tiles, np.int64), dict(mid.values)
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        tiles = np.add.outer(offsets, np.arange(values[name].layout.owners)) % mid.tiles
        best = int(heights[tiles].max(axis=1).argmin())
        heights[tiles[best]] = heights[tiles[best]].max() + sizes[name]
        values[name] = evolve(values[name], owners=OwnerMap(int(offsets[best])))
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


def weight_sets(
    mid: Mid, homes: Mapping[str, Static], tables: Mapping[Static, str]
) -> tuple[Mid, dict[str, WeightSet]]:
    """A blob for each iteration of a Repeat, each other large matrix, and each of the host's tables.

    The batch may decide which small values are folded. Those have two blobs, so little is then packed again.
    """
    members: dict[str, list[tuple[str, int]]] = {}
    large = map("matrix{}".format, count())
    for name, static in sorted(homes.items()):
        value = mid.values[name]
        if static.loop:
            blobs = [f"{static.loop}.{iteration}" for iteration in range(static.count)]
        elif matrix_bytes(*value.layout.shape[1:], value.precision) >= _LARGE:
            blobs = [next(large)]
        else:
            blobs = ["shared" if isinstance(static.node, Parameter) else "folded"]
        for iteration, blob in enumerate(blobs):
            members.setdefault(blob, []).append((name, iteration))

    def home(name: str, iteration: int) -> Home:
        value = mid.values[name]
        return Home(homes[name].in_iteration(iteration), value.layout.shape[1:], value.precision, value.scale)

    sets = {blob: WeightSet(tuple(home(*member) for member in held)) for blob, held in members.items()}
    for static, blob in tables.items():
        rows, columns = static.node.shape
        sets[blob] = WeightSet((Home(static.in_iteration(0), (rows, columns), "fp16", 0),))
    return evolve(mid, weights={blob: tuple(held) for blob, held in members.items()}), sets


def _bytes(value: Value) -> int:
    return value.size * value.count
