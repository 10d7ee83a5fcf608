"""Tile mappings, which are ordinary edits of a recipe's owners, and the block transposes worth trying."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.compiler.backend.placement import Placement
from ipubuild.ipu.compiler.graph import ir as graph
from ipubuild.ipu.compiler.low.ir import Low
from ipubuild.ipu.compiler.mid.ir import Mid
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.plan.recipe import Path, Recipe
from ipubuild.ipu.compiler.search.fabric import Fabric


@frozen
class Transposition:
    """`saving` is in cycles, by the fabric-load model. With none, this is the identity."""

    block: int = 1
    width: int = 1
    saving: int = 0

    def mapping(self, tiles: int) -> Ints:
        """A last block that is not complete stays put."""
        tile = np.arange(tiles)
        offset = tile % self.block
        moved = tile - offset + offset % self.width * (self.block // self.width) + offset // self.width
        return np.where(tile < tiles - tiles % self.block, moved, tile)


def best_transposition(mid: Mid, low: Low, placement: Placement) -> Transposition:
    fabric = Fabric(low, placement)
    options = Transposition(), *_transpositions(mid)
    scores = {each: fabric.score(each.mapping(mid.tiles)) for each in options}
    best = min(scores, key=scores.__getitem__)
    saving = scores[Transposition()][0] - scores[best][0]
    return Transposition(best.block, best.width, saving) if saving else Transposition()


def _transpositions(mid: Mid) -> Iterator[Transposition]:
    blocks = {mid.tiles}
    for layout in {value.layout for value in mid.values.values()}:
        for axis in layout.order:
            blocks |= {layout.stride(axis), layout.stride(axis) * layout.counts[axis]}
    for block in sorted(blocks):
        yield from (Transposition(block, width) for width in range(2, block) if block % width == 0)


def checked(mapping: Any, tiles: int) -> list[int]:
    numbers = isinstance(mapping, list) and all(type(tile) is int for tile in mapping)
    if not numbers or sorted(mapping) != list(range(tiles)):
        raise BuildError(f"a mapping must be a list that has each tile from 0 to {tiles - 1} once.")
    return list(mapping)


def relabelled(recipe: Recipe, source: graph.Graph, mapping: Sequence[int]) -> Recipe:
    """The recipe with every input home, working domain and result home moved from tile t to `mapping[t]`."""
    given = [node.name for node in source.operations() if not isinstance(node, graph.Apply)]
    working = [node.name for node in source.applications()] + [loop.name for loop in source.loops()]
    homes: dict[Path, OwnerMap] = {("owners", "inputs", name): OwnerMap() for name in given}
    homes |= {("owners", "operators", name): OwnerMap() for name in (*working, *source.results().values())}
    homes |= {path: home for path, home in recipe.entries if path[0] == "owners"}

    def moved(home: OwnerMap) -> OwnerMap:
        if home.fault(1, len(mapping)):
            return home  # Planning will say what is wrong with it.
        tiles = mapping if home.embedding is None else [mapping[tile] for tile in home.embedding]
        return OwnerMap(home.rotation, tuple(tiles)).normalised(len(mapping))

    return recipe.edited({path: moved(home) for path, home in homes.items()})
