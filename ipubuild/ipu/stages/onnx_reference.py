"""The reference that a package made from an ONNX file is validated against: the file itself."""

from ipubuild.core.declare.results import progress
from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.checkpoints.weights import Location
from ipubuild.ipu.models.onnx import reference
from ipubuild.ipu.models.onnx.file import read
from ipubuild.ipu.models.onnx.location import found


def evaluator(
    location: Location, content: str, sizes: dict[str, int], outputs: list[str], context: int
) -> tuple[reference.Evaluate, str]:
    file = read(*found(location, progress))
    if file.content() != content:
        raise BuildError(f"{file.name} changed since it was read; build again")
    return reference.evaluator(file, sizes, outputs, context)
