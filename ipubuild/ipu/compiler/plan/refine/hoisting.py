"""Takes out of a loop some work that would be the same in every iteration."""

import math

from attrs import evolve

from ipubuild.ipu.compiler.mid.ir import Copy, Mid, Step
from ipubuild.ipu.compiler.plan.choices import Choices
from ipubuild.ipu.compiler.plan.refine.prefetch import SMALL
from ipubuild.ipu.compiler.plan.setting import Setting


def hoist(mid: Mid, choices: Choices, setting: Setting) -> Mid:
    """That is a copy of values which do not change, and the zeros of a copy which leaves holes.

    The walk leaves a region of straight code before each loop, and the work goes to the end of that.
    """
    values, regions = dict(mid.values), list(mid.regions)
    iterated = {name for name, value in values.items() if value.count > 1}

    def is_chosen(copy: Copy, before: list[Step]) -> bool:
        """All that is hoisted stays in memory throughout the loop."""
        operation, size = values[copy.site].operation, sum(values[each.site].size for each in (copy, *before))
        return size <= SMALL and choices.pick(
            ("plans", operation, "hoisted"), operation, setting.allowance > 0
        )

    for index, loop in enumerate(regions):
        if loop.count == 1:
            continue
        changing, yields = (
            iterated | {*loop.carried, *(each.name for each in loop.inputs)},
            {*loop.carried.values()},
        )
        before: list[Step] = []
        body: list[Step] = []
        for step in loop.body:
            if isinstance(step, Copy) and step.site not in yields:
                if changing.isdisjoint(step.operands) and is_chosen(step, before):
                    before.append(step)
                    continue
                if _leaves_holes(step, mid) and is_chosen(step, before):
                    before.append(zeros := Copy(f"{step.site}/zeros", {}))
                    values[zeros.site] = values[step.site]
                    values[step.site] = evolve(values[step.site], alias=zeros.site)
                    step = evolve(step, fills=False)
            body.append(step)
            changing.update(step.results)
        regions[index - 1] = evolve(regions[index - 1], body=(*regions[index - 1].body, *before))
        regions[index] = evolve(loop, body=tuple(body))
    return evolve(mid, values=values, regions=tuple(regions))


def _leaves_holes(copy: Copy, mid: Mid) -> bool:
    areas = (each.table[4] @ each.table[5] for each in copy.windows.values())
    return bool(sum(areas) < math.prod(mid.values[copy.site].layout.shape))
