"""How an image becomes a vision graph's input. A package carries this, as JSON."""

import math
from typing import Any

from attrs import asdict, fields_dict, frozen

from ipubuild.errors import BuildError
from ipubuild.models.table import Table

VERSION = 1
MAX_SIDE = 8192
_BICUBIC = 3


@frozen
class Preparation:
    size: int
    """The side of the square that is cut from the centre of the resized image."""
    patch: int
    channels: int = 3
    resize: int | None = None
    """The side to resize to: by default `size`, and 0 for no resizing."""
    keep_aspect: bool = False
    """Whether `resize` applies only to the shortest edge."""
    resample: int = _BICUBIC
    """Pillow's number for the filter."""
    rescale: float = 1 / 255
    mean: tuple[float, ...] = (0.5,)
    deviation: tuple[float, ...] = (0.5,)

    def as_json(self) -> dict[str, Any]:
        lists = {"mean": list(self.mean), "deviation": list(self.deviation)}
        return {"version": VERSION} | asdict(self) | lists


def for_inputs(entries: dict[str, Any], inputs: dict[str, tuple[int, ...]], file: str) -> Preparation | None:
    """The preparation in `entries`, if any, checked against the shapes of a graph's inputs."""
    if not entries:
        return None
    parsed = parse(Table(entries, file, "image."))
    tokens, values = (parsed.size // parsed.patch) ** 2, parsed.channels * parsed.patch**2
    if [shape[1:] for shape in inputs.values()] != [(tokens, values)]:
        shapes = " and ".join(str(list(shape)) for shape in inputs.values())
        raise BuildError(f"{file}: image makes [batch, {tokens}, {values}], and the graph takes {shapes}")
    return parsed


def parse(table: Table) -> Preparation:
    """Fills in every default, so that equal preparations have equal JSON."""
    if (version := table.get("version", int, VERSION)) != VERSION:
        raise table.fault("version", f"is {version}, and this ipubuild reads version {VERSION}; upgrade it")
    table.only("version", *fields_dict(Preparation))
    size = table.within("size", table.require("size", int), 1, MAX_SIDE)
    channels = table.within("channels", 3, 1, 1024)

    def per_channel(key: str) -> tuple[float, ...]:
        values = table.several(key, float, [0.5])
        if len(values) not in (1, channels) or not all(map(math.isfinite, values)):
            raise table.fault(key, f"must be one finite number, or one for each of the {channels} channels")
        return tuple(values * (channels // len(values)))

    if 0 in per_channel("deviation"):
        raise table.fault("deviation", "must not be 0")
    if not 0 < (rescale := table.get("rescale", float, 1 / 255)) < math.inf:
        raise table.fault("rescale", "must be a positive number")
    return Preparation(
        size,
        table.within("patch", table.require("patch", int), 1, size),
        channels,
        table.within("resize", size, 0, MAX_SIDE),
        table.get("keep_aspect", bool, False),
        table.within("resample", _BICUBIC, 0, 5),
        rescale,
        per_channel("mean"),
        per_channel("deviation"),
    )
