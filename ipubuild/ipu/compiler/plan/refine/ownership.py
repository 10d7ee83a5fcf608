"""Puts every result on the tiles that the recipe asks for, and copies operands that are then out of place."""

import numpy as np
from attrs import evolve

from ipubuild.ipu.compiler.mid.ir import Compute, Copy, Mid, Repeat, Step, Value, identity
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.plan.choices import Choices, RecipeError


def assign(mid: Mid, choices: Choices) -> Mid:
    values, readers = dict(mid.values), mid.readers()
    homed = {name for step in mid.steps for name in _place_results(mid, choices, step, values)}
    # A copy that only one Compute reads, and that has no home, delivers straight to that Compute's owners.
    free = {step.site for step in mid.steps if isinstance(step, Copy) and readers[step.site] == 1} - homed

    def gathered(region: Repeat) -> Repeat:
        body: list[Step] = []
        for step in region.body:
            if isinstance(step, Compute):
                owners, operands = values[step.site].owners, list(step.operands)
                for index, name in enumerate(operands):
                    if name in free:
                        values[name] = values[name].on(owners)
                    elif not same_tiles(values[name], values[step.site], mid.tiles):
                        operands[index] = site = f"{step.site}/operand{index}"
                        value, operation = values[name], values[step.site].operation
                        values[site] = Value(operation, value.layout, owners, value.precision, value.scale)
                        body.append(identity(site, name, values[name].layout))
                step = evolve(step, operands=tuple(operands))
            body.append(step)
        return evolve(region, body=tuple(body))

    return evolve(mid.rewritten(gathered), values=values)


def same_tiles(a: Value, b: Value, device: int) -> bool:
    return np.array_equal(a.owners.tiles(a.layout.owners, device), b.owners.tiles(b.layout.owners, device))


def _place_results(mid: Mid, choices: Choices, step: Step, values: dict[str, Value]) -> tuple[str, ...]:
    """A step's results are one storage group. Returns them if the recipe gives them a home."""
    if not step.results:
        return ()
    value = values[step.site]
    default = _within(choices.domain(value.operation), value.owners, mid.tiles)
    paths = [("owners", "results", name) for name in step.results]
    homes = {path: choices.owners(path, value.operation, default) for path in paths}
    asked = {path: home for path, home in homes.items() if home != default}
    for path, home in asked.items():
        if fault := home.fault(value.layout.owners, mid.tiles):
            raise RecipeError(path, f"cannot hold this result: {fault}.")
    stated = [evolve(value, owners=homes[path]) for path in paths if path in choices.asked]
    if not all(same_tiles(stated[0], other, mid.tiles) for other in stated):
        raise RecipeError(paths[-1], f"conflicts with the home of {step.site}, which the same call writes.")
    for name in step.results:
        values[name] = values[name].on(next(iter(asked.values()), default))
    return step.results if asked else ()


def _within(domain: OwnerMap, own: OwnerMap, device: int) -> OwnerMap:
    """`own` counts in the tiles of `domain`."""
    if own.embedding is None:
        return domain.rotated(own.rotation, device)
    tiles = domain.tiles(domain.size(device), device)
    return OwnerMap(own.rotation, tuple(tiles[list(own.embedding)].tolist())).normalised(device)
