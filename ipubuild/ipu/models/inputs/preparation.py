"""How an image or a text becomes a graph's input. A package carries this in its index."""

import math
from typing import Any

from attrs import asdict, field, fields_dict, frozen

from ipubuild.core.errors import BuildError
from ipubuild.core.tables import Table

VERSION = 1
MAX_SIDE = 8192
_BICUBIC = 3


@frozen
class Preparation:
    size: int
    """The side of the square that is cut from the centre of the resized image."""
    patch: int | None
    """The side of a patch, or None if the graph takes whole images as `[batch, channels, size, size]`."""
    channels: int
    resize: int
    """The side to resize to, or 0 for no resizing."""
    keep_aspect: bool
    """Whether `resize` applies only to the shortest edge."""
    resample: int
    """Pillow's number for the filter."""
    rescale: float
    mean: list[float]
    deviation: list[float]

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION} | asdict(self)


@frozen
class Tokenization:
    tokenizer: bytes = field(repr=False)
    """A `tokenizer.json` that pads and cuts to the graph's length."""
    logit_scale: float | None = None
    logit_bias: float | None = None

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION} | asdict(self)


def for_inputs(
    entries: dict[str, Any], inputs: dict[str, tuple[int, ...]], file: str
) -> Preparation | Tokenization | None:
    """The preparation in `entries`, if any, checked against the shapes of a graph's inputs."""
    if not entries:
        return None
    shapes = " and ".join(str(list(shape)) for shape in inputs.values())
    if is_for_text(entries):
        table = Table(entries, file)
        table.check_version(table.get("version", int, VERSION), VERSION)
        if [len(shape) for shape in inputs.values()] != [2]:
            raise BuildError(f"{file}: the tokenizer makes [batch, tokens], and the graph takes {shapes}")
        scale, bias = (table.get(key, float, None) for key in ("logit_scale", "logit_bias"))
        return Tokenization(entries["tokenizer"], scale, bias)
    parsed = parse(Table(entries, file, "image."))
    size, patch, channels = parsed.size, parsed.patch, parsed.channels
    made = ((size // patch) ** 2, channels * patch**2) if patch else (channels, size, size)
    if [shape[1:] for shape in inputs.values()] != [made]:
        hint = "" if patch or any(len(shape) != 3 for shape in inputs.values()) else "; set image.patch"
        raise BuildError(
            f"{file}: image makes [batch, {', '.join(map(str, made))}], and the graph takes {shapes}{hint}"
        )
    return parsed


def is_for_text(entries: dict[str, Any]) -> bool:
    return isinstance(entries.get("tokenizer"), bytes)


def parse(table: Table) -> Preparation:
    """Fills in every default, so that equal preparations have equal JSON."""
    table.check_version(table.get("version", int, VERSION), VERSION)
    table.only("version", *fields_dict(Preparation))
    size = table.within("size", table.require("size", int), 1, MAX_SIDE)
    channels = table.within("channels", 3, 1, 1024)

    def per_channel(key: str) -> list[float]:
        values = table.several(key, float, [0.5])
        if len(values) not in (1, channels) or not all(map(math.isfinite, values)):
            raise table.fault(key, f"must be one finite number, or one for each of the {channels} channels")
        return values * (channels // len(values))

    if 0 in per_channel("deviation"):
        raise table.fault("deviation", "must not be 0")
    if not 0 < (rescale := table.get("rescale", float, 1 / 255)) < math.inf:
        raise table.fault("rescale", "must be a positive number")
    return Preparation(
        size,
        None if table.entries.get("patch") is None else table.within("patch", size, 1, size),
        channels,
        table.within("resize", size, 0, MAX_SIDE),
        table.get("keep_aspect", bool, False),
        table.within("resample", _BICUBIC, 0, 5),
        rescale,
        per_channel("mean"),
        per_channel("deviation"),
    )
