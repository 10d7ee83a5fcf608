"""Reads users' input files, and cuts them into the batches that a graph takes."""

import itertools
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ipubuild.compiler.graph import inputs as graph_inputs
from ipubuild.compiler.graph import ir
from ipubuild.errors import BuildError
from ipubuild.models.inputs import images, seeds
from ipubuild.models.inputs.preparation import Preparation, for_inputs
from ipubuild.package.host import Input
from ipubuild.target.formats import LARGEST_FP16

Array = NDArray[Any]
_SEEDED_BATCHES = 4


@frozen
class Batch:
    inputs: dict[str, Array]
    labels: tuple[str, ...]
    """A name for each image, but none for the copies that fill the last batch. Without images, one name."""
    files: tuple[str, ...] = ()
    """For each label, the name of the file that it came from."""


def for_graph(
    graph: ir.Graph, files: Mapping[str, Path], preparation: dict[str, Any], rule: str, first_seed: int
) -> list[Batch]:
    """The batches in `files`, or seeded ones if there are no files."""
    if not files:
        numbers = range(first_seed, first_seed + _SEEDED_BATCHES)
        return [Batch(seeds.inputs(graph, seed), (f"seed {seed}",)) for seed in numbers]
    inputs = graph_inputs.described(graph)
    parsed = for_inputs(preparation, {each.name: each.shape for each in inputs}, rule)
    return list(batches(dict(sorted(files.items())), inputs, parsed))


def batches(
    files: Mapping[str, Path], inputs: Sequence[Input], preparation: Preparation | None
) -> Iterator[Batch]:
    """`files` maps the names to report to the files to read."""
    if not inputs:
        raise BuildError("The graph has no input, so it cannot be given files.")
    if preparation is None:
        for label, file in files.items():
            yield from _array_batches(label, file, inputs)
        return
    (taken,) = inputs
    pictures = ((name, *each) for name, file in files.items() for each in _pictures(name, file, preparation))
    while group := list(itertools.islice(pictures, taken.shape[0])):
        names, labels, pixels = zip(*group, strict=True)
        filled = [*pixels, *pixels[:1] * (taken.shape[0] - len(group))]
        yield Batch({taken.name: images.patches(np.stack(filled), preparation.patch)}, labels, names)


def _pictures(label: str, file: Path, preparation: Preparation) -> Iterator[tuple[str, Array]]:
    if file.suffix.lower() not in (".npy", ".npz"):
        yield label, images.pixel_values(file, preparation)
        return
    pixels = read_arrays(file, ["pixel_values"])["pixel_values"]
    stack = pixels[None] if pixels.ndim == 3 else pixels
    side, patch = preparation.size, preparation.patch
    grid = [edge // patch for edge in stack.shape[2:]]
    if grid != [side // patch] * 2 or stack.shape[1] != preparation.channels:
        wanted = f"[N, {preparation.channels}, {side}, {side}]"
        raise BuildError(f"{file} holds {list(pixels.shape)}; the model takes pixel values as {wanted}")
    covered = side // patch * patch
    for index, picture in enumerate(stack):
        yield f"{label}[{index}]", _floats(picture[:, :covered, :covered], file)


def _array_batches(label: str, file: Path, inputs: Sequence[Input]) -> Iterator[Batch]:
    """The inputs of one run, or of several joined along the first axis."""
    arrays = read_arrays(file, [each.name for each in inputs])
    runs = max(1, arrays[inputs[0].name].size // math.prod(inputs[0].shape))
    for each in inputs:
        if arrays[each.name].shape != (runs * each.shape[0], *each.shape[1:]):
            raise BuildError(
                f"{file} holds {list(arrays[each.name].shape)} for {each.name}; "
                f"the graph takes {list(each.shape)}, or several of those joined along the first axis"
            )
    for run in range(runs):
        parts = {
            each.name: _checked(arrays[each.name].reshape(runs, *each.shape)[run], each, file)
            for each in inputs
        }
        yield Batch(parts, (f"{label}[{run}]",), (label,))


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


def _checked(array: Array, taken: Input, file: Path) -> Array:
    if taken.kind != "integer":
        is_mask = taken.kind == "mask" and array.dtype.kind == "f"
        return _floats(np.maximum(array, -LARGEST_FP16) if is_mask else array, file)
    if array.dtype.kind == "f" or array.max() > np.iinfo(np.int32).max:
        raise BuildError(
            f"{file} holds {array.dtype} values for {taken.name}; it takes integers that fit 32 bits"
        )
    return np.array(array, np.int64)


def _floats(array: Array, file: Path) -> Array:
    if array.dtype.kind != "f":
        raise BuildError(
            f"{file} holds {array.size} values of {array.dtype}; the model takes prepared float32 values"
        )
    if not np.abs(array).max() <= LARGEST_FP16:
        raise BuildError(f"{file} holds a NaN, or a value beyond FP16's range of {LARGEST_FP16}")
    return np.array(array, np.float32, order="C")
