"""Joins the package's head to the program and the weights, which the store then keeps once."""

from typing import Any

from ipubuild.engine.declare.results import Joined
from ipubuild.models.inputs.preparation import for_inputs
from ipubuild.package import write
from ipubuild.store.blob import Blob


def package(
    program: Blob,
    code: bytes,
    weights: dict[str, Blob],
    inputs: dict[str, tuple[int, ...]],
    preparation: dict[str, Any],
    rule: str,
) -> Joined:
    parsed = for_inputs(preparation, inputs, rule)
    head = write.write(program, code, weights, parsed.as_json() if parsed else {})
    return Joined((head, program, *(weights[name] for name in sorted(weights))))
