"""The reference that a package made from an ONNX file is validated against: the file itself."""

from collections.abc import Callable, Mapping

from ipubuild.engine.declare.results import progress
from ipubuild.errors import BuildError
from ipubuild.models.checkpoints.weights import Location
from ipubuild.models.onnx import reference
from ipubuild.models.onnx.location import opened
from ipubuild.package.steps import Array


def evaluator(
    location: Location, content: str, sizes: dict[str, int]
) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    file = opened(location, progress)
    if file.content() != content:
        raise BuildError(f"{file.name} changed since it was read; build again")
    return reference.evaluator(file, sizes)
