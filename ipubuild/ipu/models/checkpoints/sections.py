"""Where a safetensors file's tensors lie, so that the digests that key the file are also theirs."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

# A format's name in a digest, and how it is read. BF16 is widened by hand, as ml_dtypes is slow to import.
FLOATS = {"F16": ("float16", "<f2"), "F32": ("float32", "<f4"), "F64": ("float64", "<f8")}
FLOATS["BF16"] = ("bfloat16", "<u2")
_LONGEST_HEADER = 100_000_000  # As in safetensors.


def label(dtype: str, shape: Sequence[int]) -> str:
    """A tensor's digest is of this, and then of its bytes."""
    return f"{FLOATS[dtype][0]} {tuple(shape)}" if dtype in FLOATS else ""


def entries(file: Path) -> Iterator[tuple[str, str, tuple[int, ...], int, int]]:
    """Each tensor's name, format and shape, and the offsets at which its bytes start and stop."""
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size) if size <= _LONGEST_HEADER else b"")
    for key, each in header.items():
        if key != "__metadata__":
            start, stop = (8 + size + int(offset) for offset in each["data_offsets"])
            yield key, each["dtype"], tuple(each["shape"]), start, stop


def starts(file: Path) -> dict[int, str]:
    """Each tensor's label, by its offset. A malformed file has none, and the source stage says why."""
    try:
        return {start: label(dtype, shape) for _, dtype, shape, start, _ in entries(file)}
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return {}
