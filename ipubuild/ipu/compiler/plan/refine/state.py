"""Saves the state for the next run. A loop can advance only a local copy's destination, so each is one."""

from attrs import evolve

from ipubuild.ipu.compiler.mid.ir import Copy, Mid, Repeat, Step, identity
from ipubuild.ipu.compiler.plan.choices import Choices


def save(mid: Mid, choices: Choices) -> Mid:
    """Each state moves to the tiles of the value that replaces it, and is written as soon as that is made."""
    values, replaced = dict(mid.values), {new: state for state, new in mid.state.items()}

    def saving(region: Repeat) -> Repeat:
        body: list[Step] = []
        waiting: list[Step] = []
        for step in region.body:
            if not isinstance(step, Copy):  # Until then, they would part copies that can share a barrier.
                body, waiting = [*body, *waiting], []
            body.append(step)
            if state := replaced.get(step.site):
                waiting.append(copy := identity(f"{state}/next", step.site, values[state].layout))
                values[state] = evolve(values[state], owners=values[step.site].owners)
                values[copy.site] = evolve(values[step.site], alias=state)
        return evolve(region, body=(*body, *waiting))

    return evolve(mid.rewritten(saving), values=values)
