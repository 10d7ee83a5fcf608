"""Makes each yield share the storage of its loop variable: in place where that is safe, or by a copy."""

from attrs import evolve

from ipubuild.ipu.compiler.mid.ir import Mid, Repeat, identity
from ipubuild.ipu.compiler.plan.choices import Choices
from ipubuild.ipu.compiler.plan.refine.ownership import same_tiles


def settle(mid: Mid, choices: Choices) -> Mid:
    values = dict(mid.values)

    def settled(region: Repeat) -> Repeat:
        body, carried = list(region.body), {}
        for variable, yielded in region.carried.items():
            written = next(index for index, step in enumerate(body) if yielded in step.results)
            still_read = any(variable in step.operands for step in body[written:])
            if still_read or not same_tiles(values[variable], values[yielded], mid.tiles):
                body.append(identity(f"{variable}/next", yielded, values[variable].layout))
                yielded = body[-1].site
            operation = values.get(yielded, values[variable]).operation
            values[yielded] = evolve(values[variable], operation=operation, alias=variable)
            carried[variable] = yielded
        return evolve(region, carried=carried, body=tuple(body))

    return evolve(mid.rewritten(settled), values=values)
