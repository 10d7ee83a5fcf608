"""Reads users' input files, and cuts them into the batches that a graph takes."""

import itertools
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph import inputs as graph_inputs
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.models.inputs import images, seeds, sentences, texts
from ipubuild.ipu.models.inputs.preparation import Preparation, Tokenization, for_inputs, is_for_text
from ipubuild.ipu.package.host import Input

Array = NDArray[Any]
_SEEDED_BATCHES = 4
# Validation's differ, so that scales are judged on inputs that they have not seen.
_FIRST_SEED = {"calibrate": 0, "validate": 1000}
_SENTENCES = {"calibrate": sentences.CALIBRATION, "validate": sentences.VALIDATION}
_ARRAYS = (".npy", ".npz")


@frozen
class Batch:
    inputs: dict[str, Array]
    labels: tuple[str, ...]
    """A name for each image or text, but none for the copies that fill the last batch. Or else one name."""
    files: tuple[str, ...] = ()
    """For each label, the name of the file that it came from."""


class Row(NamedTuple):
    """One image's pixel values, or one text's token ids."""

    values: Array
    label: str = ""
    file: str = ""


def for_graph(
    graph: ir.Graph,
    files: Mapping[str, Path],
    preparation: dict[str, Any],
    rule: str,
    task: Literal["calibrate", "validate"],
) -> list[Batch]:
    """The batches in `files`. With no files, a text tower gets built-in sentences, and other graphs noise."""
    if are_seeded(files, preparation):
        numbers = range(_FIRST_SEED[task], _FIRST_SEED[task] + _SEEDED_BATCHES)
        return [Batch(seeds.inputs(graph, seed), (f"seed {seed}",)) for seed in numbers]
    inputs = graph_inputs.described(graph)
    parsed = for_inputs(preparation, {each.name: each.shape for each in inputs}, rule)
    if not files and isinstance(parsed, Tokenization):
        tokenizer = texts.compiled(parsed.tokenizer)
        rows = (Row(texts.token_ids(text, tokenizer), f"{text[:40]!r}") for text in _SENTENCES[task])
        return list(grouped(rows, inputs[0], parsed))
    return list(batches(dict(sorted(files.items())), inputs, parsed))


def are_seeded(files: Mapping[str, Path], preparation: dict[str, Any]) -> bool:
    return not files and not is_for_text(preparation)


def batches(
    files: Mapping[str, Path], inputs: Sequence[Input], preparation: Preparation | Tokenization | None
) -> Iterator[Batch]:
    """`files` maps the names to report to the files to read."""
    if not inputs:
        raise BuildError("The graph has no input, so it cannot be given files.")
    if preparation is None:
        for label, file in files.items():
            yield from _array_batches(label, file, inputs)
    elif isinstance(preparation, Tokenization):
        yield from grouped(_texts(files, inputs[0], preparation), inputs[0], preparation)
    else:
        rows = (
            row for label, file in files.items() for row in _pictures(label, file, inputs[0], preparation)
        )
        yield from grouped(rows, inputs[0], preparation)


def grouped(rows: Iterable[Row], taken: Input, preparation: Preparation | Tokenization) -> Iterator[Batch]:
    """Copies of its first row fill the last batch."""
    rows, size = iter(rows), taken.shape[0]
    while group := list(itertools.islice(rows, size)):
        values, labels, files = zip(*group, strict=True)
        filled = np.stack([*values, *values[:1] * (size - len(group))])
        if isinstance(preparation, Preparation) and preparation.patch:
            filled = images.patches(filled, preparation.patch)
        yield Batch({taken.name: filled}, labels, files)


def _pictures(label: str, file: Path, taken: Input, preparation: Preparation) -> Iterator[Row]:
    if file.suffix.lower() not in _ARRAYS:
        yield Row(images.pixel_values(file, preparation), label, label)
        return
    pixels = read_arrays(file, ["pixel_values"])["pixel_values"]
    stack = pixels[None] if pixels.ndim == 3 else pixels
    side, patch = preparation.size, preparation.patch or 1
    grid = [edge // patch for edge in stack.shape[2:]]
    if grid != [side // patch] * 2 or stack.shape[1] != preparation.channels:
        wanted = f"[N, {preparation.channels}, {side}, {side}]"
        raise BuildError(f"{file} holds {list(pixels.shape)}; the model takes pixel values as {wanted}")
    covered = side // patch * patch
    for index, picture in enumerate(stack):
        yield Row(checked(picture[:, :covered, :covered], taken, file), f"{label}[{index}]", label)


def _texts(files: Mapping[str, Path], taken: Input, tokenization: Tokenization) -> Iterator[Row]:
    tokenizer, length = texts.compiled(tokenization.tokenizer), taken.shape[1]
    for label, file in files.items():
        if file.suffix.lower() in _ARRAYS:
            ids = checked(read_arrays(file, [taken.name])[taken.name], taken, file)
            if ids.ndim > 2 or ids.shape[-1:] != (length,):
                raise BuildError(
                    f"{file} holds {list(ids.shape)}; the model takes token ids as [N, {length}]"
                )
        else:
            ids = np.stack([texts.token_ids(text, tokenizer) for text in texts.sentences(file)])
        yield from (Row(row, f"{label}[{index}]", label) for index, row in enumerate(np.atleast_2d(ids)))


def _array_batches(label: str, file: Path, inputs: Sequence[Input]) -> Iterator[Batch]:
    """The inputs of one run, or of several joined along the first axis."""
    arrays = read_arrays(file, [each.name for each in inputs])
    runs = max(1, arrays[inputs[0].name].size // math.prod(inputs[0].shape))
    for each in inputs:
        if (arrays[each.name].shape or (1,)) != (runs * each.shape[0], *each.shape[1:]):
            raise BuildError(
                f"{file} holds {list(arrays[each.name].shape)} for {each.name}; "
                f"the graph takes {list(each.shape)}, or several of those joined along the first axis"
            )
    split = {each: arrays[each.name].reshape(runs, *each.shape) for each in inputs}
    for run in range(runs):
        parts = {each.name: checked(array[run], each, file) for each, array in split.items()}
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
