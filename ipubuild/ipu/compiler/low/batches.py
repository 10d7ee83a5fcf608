"""Finds the copies that can share a barrier."""

from collections.abc import Iterator

from ipubuild.ipu.compiler.low.buffers import Place
from ipubuild.ipu.compiler.mid.ir import Compute, Copy, Probe, Step


def batches(steps: tuple[Step, ...], places: dict[str, Place]) -> Iterator[list[Copy] | Compute | Probe]:
    """Runs of copies none of which touches storage that another writes. Any other step is alone."""

    def touches(copy: Copy, writer: Copy) -> bool:
        return any(places[name].buffer == places[writer.site].buffer for name in (*copy.operands, copy.site))

    batch: list[Copy] = []
    for step in steps:
        if batch and (
            not isinstance(step, Copy) or any(touches(step, each) or touches(each, step) for each in batch)
        ):
            yield batch
            batch = []
        if isinstance(step, Copy):
            batch.append(step)
        else:
            yield step
    if batch:
        yield batch
