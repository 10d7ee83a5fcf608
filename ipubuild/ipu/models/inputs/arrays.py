"""Reads the arrays in users' files, and checks that an input can take them."""

import zipfile
from pathlib import Path

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.package.host import Input
from ipubuild.ipu.package.steps import Array


def read_arrays(file: Path, names: list[str]) -> dict[str, Array]:
    """A .npy file has one array, which gets the first name."""
    try:
        loaded = np.load(file, mmap_mode="r")
        arrays = {names[0]: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise BuildError(f"{file} cannot be read: {error.strerror}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile):
        raise BuildError(f"{file} is not a whole .npy or .npz file of numbers") from None
    if isinstance(loaded, np.ndarray) and len(names) > 1:
        raise BuildError(f"{file} has one array; give a .npz file with {', '.join(names)}")
    for name in names:
        if name not in arrays:
            raise BuildError(f"{file} has no array {name!r}; give a .npz file with {', '.join(names)}")
        if arrays[name].dtype.kind not in "biuf" or not arrays[name].size:
            raise BuildError(f"{file} holds {arrays[name].size} values of {arrays[name].dtype} for {name}")
    return arrays


def checked(array: Array, taken: Input, source: Path | str) -> Array:
    """The array as the host takes it. `source` is what errors say that it came from."""
    if taken.kind != "integer" and array.dtype.kind != "f":
        raise BuildError(
            f"{source} holds {array.size} values of {array.dtype}; the model takes prepared float32 values"
        )
    if fault := taken.fault(array):
        raise BuildError(f"{source} holds {fault}")
    with np.errstate(over="ignore"):
        return np.array(array, np.int64 if taken.kind == "integer" else np.float32, order="C")
