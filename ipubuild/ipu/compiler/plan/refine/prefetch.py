"""Sends copies with the phase before theirs, which saves a barrier."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from attrs import evolve

from ipubuild.ipu.compiler.mid.ir import Copy, Mid, Repeat, Step
from ipubuild.ipu.compiler.plan.choices import Choices

SMALL = 16 * 1024  # Bytes on a tile. More than this is not held through other work.


def prefetch(mid: Mid, choices: Choices) -> Mid:
    """A phase moves if it sends only vectors of weights, or only to tiles that are idle in between."""

    def tiles(steps: Sequence[Step]) -> set[int]:
        values = [mid.values[name] for step in steps for name in step.results]
        places = [each.owners.tiles(each.layout.owners, mid.tiles) for each in values]
        return set(np.concatenate(places).tolist())

    def can_move(phase: list[Step], earlier: list[Step], between: list[Step]) -> bool:
        read = {name for copy in phase for name in copy.operands}
        if read & {name for step in (*earlier, *between) for name in step.results}:
            return False
        are_weights = all(mid.values[name].role == "parameter" for name in read)
        if are_weights and sum(mid.values[copy.site].size for copy in phase) <= SMALL:
            return True
        return bool(between) and all(step.results for step in between) and not tiles(phase) & tiles(between)

    def moved(region: Repeat) -> Repeat:
        done: list[Step] = []
        last: list[Step] = []  # The latest phase, and the steps after it.
        between: list[Step] = []
        for group in _phases(region.body):
            operation = mid.values[group[0].site].operation if group[0].results else ""
            path = ("plans", operation, "prefetch")
            if not isinstance(group[0], Copy):
                between += group
            elif (
                last and can_move(group, last, between) and choices.pick(path, operation, True, (True, False))
            ):
                last += group
            else:
                done, last, between = [*done, *last, *between], group, []
        return evolve(region, body=(*done, *last, *between))

    return mid.rewritten(moved)


def _phases(steps: Sequence[Step]) -> list[list[Step]]:
    """Runs of copies of which none reads another, and runs of other steps."""
    groups: list[list[Step]] = []
    for is_copy, run in groupby(steps, lambda step: isinstance(step, Copy)):
        groups.append([])
        for step in run:
            if is_copy and any(earlier.site in step.operands for earlier in groups[-1]):
                groups.append([])
            groups[-1].append(step)
    return groups
