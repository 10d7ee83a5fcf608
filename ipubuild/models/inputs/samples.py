"""Reads users' input files, and cuts them into the batches that a graph takes."""

import itertools
import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ipubuild.compiler.graph import ir
from ipubuild.errors import BuildError
from ipubuild.models.checkpoints import seeded
from ipubuild.models.inputs import images
from ipubuild.models.inputs.preparation import Preparation, for_inputs

Array = NDArray[np.float32]
Shapes = Mapping[str, tuple[int, ...]]
_FP16_MAX = 65504
_SEEDED_BATCHES = 4


@frozen
class Batch:
    inputs: dict[str, Array]
    labels: tuple[str, ...]
    """A name for each image, but none for the copies that fill the last batch. Without images, one name."""


def for_graph(
    graph: ir.Graph, files: Mapping[str, Path], preparation: dict[str, Any], rule: str, first_seed: int
) -> list[Batch]:
    """The batches in `files`, or seeded ones if there are no files."""
    if not files:
        seeds = range(first_seed, first_seed + _SEEDED_BATCHES)
        return [Batch(seeded.inputs(graph, seed), (f"seed {seed}",)) for seed in seeds]
    shapes = {node.name: node.shape for node in graph.nodes if isinstance(node, ir.Input)}
    return list(batches(dict(sorted(files.items())), shapes, for_inputs(preparation, shapes, rule)))


def batches(files: Mapping[str, Path], shapes: Shapes, preparation: Preparation | None) -> Iterator[Batch]:
    """`files` maps the names to report to the files to read."""
    if not shapes:
        raise BuildError("The graph has no input, so it cannot be given files.")
    if preparation is None:
        for label, file in files.items():
            yield from _array_batches(label, file, shapes)
        return
    ((name, (size, *_)),) = shapes.items()
    pictures = (picture for label, file in files.items() for picture in _pictures(label, file, preparation))
    while group := dict(itertools.islice(pictures, size)):
        filled = [*group.values(), *[next(iter(group.values()))] * (size - len(group))]
        yield Batch({name: images.patches(np.stack(filled), preparation.patch)}, tuple(group))


def _pictures(label: str, file: Path, preparation: Preparation) -> Iterator[tuple[str, Array]]:
    if file.suffix.lower() not in (".npy", ".npz"):
        yield label, images.pixel_values(file, preparation)
        return
    pixels = _arrays(file, ["pixel_values"])["pixel_values"]
    stack = pixels[None] if pixels.ndim == 3 else pixels
    side, patch = preparation.size, preparation.patch
    grid = [edge // patch for edge in stack.shape[2:]]
    if grid != [side // patch] * 2 or stack.shape[1] != preparation.channels:
        wanted = f"[N, {preparation.channels}, {side}, {side}]"
        raise BuildError(f"{file} holds {list(pixels.shape)}; the model takes pixel values as {wanted}")
    covered = side // patch * patch
    for index, picture in enumerate(stack):
        yield f"{label}[{index}]", _floats(picture[:, :covered, :covered], file)


def _array_batches(label: str, file: Path, shapes: Shapes) -> Iterator[Batch]:
    """The inputs of one run, or of several joined along the first axis."""
    arrays = _arrays(file, list(shapes))
    first = next(iter(shapes))
    runs = max(1, arrays[first].size // math.prod(shapes[first]))
    for name, (rows, *rest) in shapes.items():
        if arrays[name].shape != (runs * rows, *rest):
            raise BuildError(
                f"{file} holds {list(arrays[name].shape)} for {name}; "
                f"the graph takes {[rows, *rest]}, or several of those joined along the first axis"
            )
    for run in range(runs):
        parts = {name: arrays[name][run * rows : (run + 1) * rows] for name, (rows, *_) in shapes.items()}
        yield Batch({name: _floats(part, file) for name, part in parts.items()}, (f"{label}[{run}]",))


def _arrays(file: Path, names: list[str]) -> dict[str, NDArray[Any]]:
    try:
        loaded = np.load(file, mmap_mode="r")
        arrays = {names[0]: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise BuildError(f"{file} cannot be read: {error.strerror}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile):
        raise BuildError(f"{file} is not a whole .npy or .npz file of numbers") from None
    for name in names:
        if name not in arrays:
            raise BuildError(f"{file} has no array {name!r}; give a .npz file with {', '.join(names)}")
        if arrays[name].dtype.kind != "f" or not arrays[name].size:
            found = f"{arrays[name].size} values of {arrays[name].dtype}"
            raise BuildError(f"{file} holds {found}; the model takes prepared float32 values")
    return arrays


def _floats(array: NDArray[Any], file: Path) -> Array:
    if not np.abs(array).max() <= _FP16_MAX:
        raise BuildError(f"{file} holds a NaN, or a value beyond FP16's range of {_FP16_MAX}")
    return np.array(array, np.float32, order="C")
