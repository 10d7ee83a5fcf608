"""Moves a small copy out of its loop, if it would give the same in every iteration."""

from attrs import evolve

from ipubuild.ipu.compiler.mid.ir import Copy, Mid, Repeat, Step
from ipubuild.ipu.compiler.plan.choices import Choices
from ipubuild.ipu.compiler.plan.refine.prefetch import SMALL


def hoist(mid: Mid, choices: Choices) -> Mid:
    """The walk leaves a region of straight code before each loop, and the copy goes to the end of that."""
    regions: list[Repeat] = []
    for region in mid.regions:
        changing = {*region.carried, *region.carried.values()}
        changing |= {name for name, value in mid.values.items() if value.count > 1}
        before: list[Step] = []
        body: list[Step] = []
        for step in region.body:
            is_same = (
                region.count > 1
                and isinstance(step, Copy)
                and changing.isdisjoint((step.site, *step.operands))
            )
            if is_same and mid.values[step.site].size <= SMALL:
                operation = mid.values[step.site].operation
                if choices.pick(("plans", operation, "hoisted"), operation, True, leaner=(False,)):
                    before.append(step)
                    continue
            body.append(step)
            changing.update(step.results)
        if before:
            regions[-1] = evolve(regions[-1], body=(*regions[-1].body, *before))
        regions.append(evolve(region, body=tuple(body)))
    return evolve(mid, regions=tuple(regions))
