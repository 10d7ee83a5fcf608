"""Gives each storage root a buffer, and each value its place in one."""

from functools import reduce

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip.chip import ALIGNMENT, Ints
from ipubuild.ipu.compiler.low.ir import Buffer
from ipubuild.ipu.compiler.mid.ir import Mid, Probe, Value
from ipubuild.ipu.compiler.mid.storage import bind


@frozen
class Place:
    """A value, `offset` bytes into `buffer` on each of `tiles`. Its Repeat advances that by `stride`."""

    value: Value
    buffer: str
    offset: int
    tiles: Ints
    sizes: Ints
    stride: int = 0


def allocate(mid: Mid) -> tuple[dict[str, Buffer], dict[str, Place]]:
    bindings = {name: bind(mid.values, name) for name in sorted(mid.values)}
    outputs = {bindings[step.value].root for step in mid.steps if isinstance(step, Probe)}
    members: dict[str, list[str]] = {}
    for name, binding in bindings.items():
        members.setdefault(binding.root, []).append(name)
    buffers, places = {}, {}
    for root, names in members.items():
        value = mid.values[root]
        tiles = value.owners.tiles(value.layout.owners, mid.tiles)
        lead = -min(bindings[name].origin for name in names)  # An alias may start below its root.
        for name in names:
            member = mid.values[name]
            sizes = member.layout.shard_bytes(member.precision)
            pointer = bindings[name].pointer
            stride = mid.values[pointer].size if pointer else 0
            places[name] = Place(member, root, lead + bindings[name].origin, tiles, sizes, stride)
        sizes = reduce(np.maximum, [_end(places[name]) for name in names])
        role = "output" if root in outputs and value.role == "transient" else value.role
        buffers[root] = Buffer(value.operation, role, tiles, sizes, max(lead, ALIGNMENT))
    return buffers, places


def _end(place: Place) -> Ints:
    """By owner, with all the members of a sequence."""
    return place.offset + (place.value.count - 1) * place.stride + place.sizes
