"""Finds the external data of a local ONNX file."""

from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.errors import BuildError


def inside(model: Path, name: str) -> Path:
    """A link may lead to where the model's own leads, as those in the hub's cache do."""
    file = model.parent / name
    homes = observed.resolved(model.parent), observed.resolved(model).parent
    if not any(map(observed.resolved(file).is_relative_to, homes)):
        raise BuildError(
            f"{file} is a link that leads out of the model's folder; put the data beside the model"
        )
    return file
