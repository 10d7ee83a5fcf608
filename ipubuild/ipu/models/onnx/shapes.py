"""Binds the symbolic dimensions of a model's inputs to the sizes in a rule's `[shapes]`."""

import re
from collections.abc import Iterable, Mapping

import onnx

from ipubuild.core.errors import BuildError, suggestion
from ipubuild.ipu.models.onnx.caches import PAST
from ipubuild.ipu.models.onnx.file import declared_sizes
from ipubuild.ipu.package.steps import Shape


def bound(inputs: Iterable[onnx.ValueInfoProto], sizes: Mapping[str, int]) -> dict[str, Shape]:
    dimensions = {each.name: _dimensions(each) for each in inputs}
    symbols = {dim: name for name in reversed(dimensions) for dim in dimensions[name] if isinstance(dim, str)}
    if key := min(sizes.keys() - symbols.keys(), default=None):
        raise BuildError(f"[shapes] has {key!r}, which is no input's dimension. {suggestion(key, symbols)}")
    if unbound := sorted(symbols.keys() - sizes.keys()):
        keys = [key if re.fullmatch(r"[\w-]+", key, re.ASCII) else f'"{key}"' for key in unbound]
        lines = [f"{key} = ...  # in {symbols[dim]}" for key, dim in zip(keys, unbound, strict=True)]
        complaint = "\n  ".join(["some dimensions have no size. Add to the rule:", "[shapes]", *lines])
        is_decoder = any(name.startswith(PAST) for name in dimensions)
        raise BuildError(
            complaint
            + "\nOr, to generate text with this decoder:\n  [generate]\n  context = ..." * is_decoder
        )
    return {
        name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in dims)
        for name, dims in dimensions.items()
    }


def _dimensions(given: onnx.ValueInfoProto) -> list[int | str]:
    """One with neither a size nor a name goes by its input and its axis."""
    if not given.type.tensor_type.HasField("shape"):
        raise BuildError(f"the input {given.name} is not a tensor with a stated shape; export it again")
    found: list[int | str] = []
    for axis, dim in enumerate(given.type.tensor_type.shape.dim):
        has_size = dim.HasField("dim_value") and dim.dim_value >= 0
        found.append(dim.dim_value if has_size else dim.dim_param or f"{given.name}[{axis}]")
    return found


def check_declared(output: onnx.ValueInfoProto, shape: Shape, sizes: Mapping[str, int]) -> None:
    """Converters leave out a shape that they do not know, and forget an output when they free the batch."""
    declared = declared_sizes(output)
    agree = (
        wanted in (None, size) or size in sizes.values()
        for wanted, size in zip(declared, shape, strict=False)
    )
    if declared and not (len(declared) == len(shape) and all(agree)):
        stated = ", ".join(str(size or "?") for size in declared)
        raise ValueError(
            f"the file declares it as [{stated}], and its nodes make {list(shape)}; export it again"
        )
