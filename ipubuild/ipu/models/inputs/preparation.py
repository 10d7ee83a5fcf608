"""How an image or a text becomes a graph's input. A package carries this in its index."""

import math
from collections.abc import Sized
from typing import Any

from attrs import asdict, field, fields_dict, frozen

from ipubuild.core.errors import BuildError
from ipubuild.core.tables import Table
from ipubuild.ipu.models.rule import MAX_DIMENSION, POOLINGS
from ipubuild.ipu.package.decoding import POSITION, TOKEN

VERSION = 1
MAX_SIDE = 8192
IDS, MASK, TYPES, POSITIONS = range(4)  # The roles of a text model's inputs.
_ROLES = {"mask": MASK, "type": TYPES, "segment": TYPES, "pos": POSITIONS}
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
    """A `tokenizer.json`. Only a SigLIP tower's pads and cuts texts itself."""
    logit_scale: float | None = None
    logit_bias: float | None = None
    pad_id: int = 0
    first_position: int = 0
    pooling: str | None = None
    normalize: bool = False
    truncate: bool = False

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION} | asdict(self)


@frozen
class Generation:
    context: int
    end_tokens: list[int]
    tokenizer: bytes | None = field(repr=False)
    truncate: bool

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION} | asdict(self)


Prepared = Preparation | Tokenization | Generation | None


def for_inputs(entries: dict[str, Any], inputs: dict[str, tuple[int, ...]], file: str) -> Prepared:
    """The preparation in `entries`, if any, checked against the shapes of a graph's inputs."""
    if not entries:
        return None
    shapes = " and ".join(str(list(shape)) for shape in inputs.values())
    if is_for_text(entries) or "end_tokens" in entries:
        table = Table(entries, file)
        table.check_version(table.get("version", int, VERSION), VERSION)
        return _generation(table, inputs) if "end_tokens" in entries else _tokenization(table, inputs)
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


def role_of(name: str, inputs: Sized) -> int:
    """What one of a text model's inputs takes, by the words in its name."""
    return next((role for word, role in _ROLES.items() if word in name.lower() and len(inputs) > 1), IDS)


def _tokenization(table: Table, inputs: dict[str, tuple[int, ...]]) -> Tokenization:
    roles, shapes = [role_of(name, inputs) for name in inputs], {*inputs.values()}
    if [len(shape) for shape in shapes] != [2] or IDS not in roles or len({*roles}) < len(roles):
        taken = " and ".join(f"{name} {list(shape)}" for name, shape in inputs.items())
        raise BuildError(
            f"{table.file}: the tokenizer makes [batch, tokens] of ids, and of one mask, token types and "
            f"positions for inputs that are named so. The graph takes {taken}"
        )
    if (pooling := table.get("pooling", str, None)) not in (None, *POOLINGS):
        raise table.fault("pooling", f"is {pooling!r}, which this ipubuild does not know")
    return Tokenization(
        table.entries["tokenizer"],
        table.get("logit_scale", float, None),
        table.get("logit_bias", float, None),
        table.within("pad_id", 0, 0, MAX_DIMENSION),
        table.within("first_position", 0, 0, MAX_DIMENSION),
        pooling,
        table.get("normalize", bool, False),
        table.get("truncate", bool, False),
    )


def _generation(table: Table, inputs: dict[str, tuple[int, ...]]) -> Generation:
    if inputs != {TOKEN: (1, 1), POSITION: (1, 1)}:
        raise BuildError(f"{table.file}: a decoder takes {TOKEN} and {POSITION}, each of [1, 1]")
    return Generation(
        table.within("context", 0, 2, MAX_DIMENSION),
        table.several("end_tokens", int, ()),
        table.entries["tokenizer"] if is_for_text(table.entries) else None,
        table.get("truncate", bool, False),
    )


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
