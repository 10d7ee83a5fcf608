"""Joins the package's head to the program and the weights, which the store then keeps once."""

from typing import Any

from ipubuild.core.declare.results import Joined, warn
from ipubuild.core.store.blob import Blob
from ipubuild.ipu.models.inputs.preparation import for_inputs
from ipubuild.ipu.package import write
from ipubuild.ipu.package.check import check_code
from ipubuild.ipu.package.form import check_blobs
from ipubuild.ipu.package.operations import Operation
from ipubuild.ipu.package.program import Room


def package(
    program: Blob,
    room: Room,
    code: bytes,
    kernels: dict[str, str],
    generated: dict[str, tuple[str, ...]],
    operations: tuple[Operation, ...],
    weights: dict[str, Blob],
    inputs: dict[str, tuple[int, ...]],
    preparation: dict[str, Any],
    rule: str,
    leaner: dict[str, Blob] | None = None,
    checkpoint: str | None = None,
    calibrated_on: str | None = None,
) -> Joined | Blob:
    """`leaner` has the package of a leaner plan, if this one did not fit. The last two are digests."""
    if calibrated_on not in (None, checkpoint):
        warn("its FP8 scales were measured on other weights. Run the target's calibrate task.")
    if leaner:
        return next(iter(leaner.values()))
    check_code(room.code, len(code))
    check_blobs(room.weights, {name: blob.size for name, blob in weights.items()})
    parsed = for_inputs(preparation, inputs, rule)
    head = write.write(
        program, code, weights, parsed.as_json() if parsed else {}, kernels, operations, generated
    )
    return Joined((head, program, *(weights[name] for name in sorted(weights))))
