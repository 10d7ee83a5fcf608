"""Where a safetensors file's tensors lie, so that the digests that key the file are also theirs."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

# A format's name in a digest, and how it is read. BF16 is widened by hand, as ml_dtypes is slow to import.
FLOATS = {"F16": ("float16", "<f2"), "F32": ("float32", "<f4"), "F64": ("float64", "<f8")}
FLOATS["BF16"] = ("bfloat16", "<u2")
LOGITS = ("logit_scale", "logit_bias")
_OF_OTHER_TOWER = {"vision": {"text_model", *LOGITS}, "text": {"vision_model", *LOGITS}}
_LONGEST_HEADER = 100_000_000  # As in safetensors.


def label(dtype: str, shape: Sequence[int]) -> str:
    """A tensor's digest is of this, and then of its bytes."""
    return f"{FLOATS[dtype][0]} {tuple(shape)}" if dtype in FLOATS else ""


def is_of(part: str | None, key: str) -> bool:
    """Whether a tensor belongs to that tower. With no `part`, all do."""
    return not part or _OF_OTHER_TOWER[part].isdisjoint(key.split("."))


def describes(part: str, key: str) -> bool:
    """Whether a tensor's value is part of how that tower's outputs are read, and no weight."""
    return part == "text" and key.endswith(LOGITS)


def entries(file: Path) -> Iterator[tuple[str, str, tuple[int, ...], int, int]]:
    """Each tensor's name, format and shape, and the offsets at which its bytes start and stop."""
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size) if size <= _LONGEST_HEADER else b"")
    for key, each in header.items():
        if key != "__metadata__":
            start, stop = (8 + size + int(offset) for offset in each["data_offsets"])
            yield key, each["dtype"], tuple(each["shape"]), start, stop


def starts(is_wanted: Callable[[str], bool], file: Path) -> dict[int, str | None]:
    """Each tensor's label by its offset, or None if its key is not wanted.

    A malformed file has no tensors, and the stage that reads it says why.
    """
    try:
        return {
            start: label(dtype, shape) if is_wanted(key) else None
            for key, dtype, shape, start, stop in entries(file)
            if start < stop
        }
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return {}
