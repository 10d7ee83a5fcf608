"""Reads users' input files, and cuts them into the batches that a graph takes."""

import itertools
import math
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
from ipubuild.ipu.models.inputs.arrays import checked, read_arrays
from ipubuild.ipu.models.inputs.preparation import (
    MASK,
    Generation,
    Preparation,
    Prepared,
    Tokenization,
    for_inputs,
    is_for_text,
    role_of,
)
from ipubuild.ipu.models.inputs.tokens import Reader
from ipubuild.ipu.package.decoding import TOKEN
from ipubuild.ipu.package.host import Input

Array = NDArray[Any]
_SEEDED_BATCHES = 4
_SEEDED_TOKENS = 12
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
    mask: Array | None = None
    """Of texts, which tokens are not padding."""


class Row(NamedTuple):
    """One image's pixel values, or what a `Reader` makes of one text."""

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
    """The batches in `files`. With none, a model with a tokenizer gets built-in sentences, others noise."""
    inputs = graph_inputs.described(graph)
    parsed = for_inputs(preparation, {each.name: each.shape for each in inputs}, rule)
    if are_seeded(files, preparation):
        numbers = range(_FIRST_SEED[task], _FIRST_SEED[task] + _SEEDED_BATCHES)
        return [Batch(_seeded(graph, seed, parsed), (f"seed {seed}",)) for seed in numbers]
    if not files and isinstance(parsed, Tokenization | Generation):
        reader = Reader(inputs, parsed, truncate=True)
        return [
            *grouped((Row(reader.row(text), texts.shown(text)) for text in _SENTENCES[task]), inputs, parsed)
        ]
    with texts.advising(f"Set text.truncate = true in {rule} to cut it."):
        return list(batches(dict(sorted(files.items())), inputs, parsed))


def are_seeded(files: Mapping[str, Path], preparation: dict[str, Any]) -> bool:
    return not files and not is_for_text(preparation)


def _seeded(graph: ir.Graph, seed: int, preparation: Prepared) -> dict[str, Array]:
    if not isinstance(preparation, Generation):
        return seeds.inputs(graph, seed)
    count = min(_SEEDED_TOKENS, preparation.context)
    return {TOKEN: np.hstack([seeds.inputs(graph, seed * _SEEDED_TOKENS + at)[TOKEN] for at in range(count)])}


def batches(
    files: Mapping[str, Path], inputs: Sequence[Input], preparation: Prepared, truncate: bool = False
) -> Iterator[Batch]:
    """`files` maps the names to report to the files to read."""
    if not inputs:
        raise BuildError("The graph has no input, so it cannot be given files.")
    if preparation is None:
        for label, file in files.items():
            yield from _array_batches(label, file, inputs)
    elif isinstance(preparation, Preparation):
        rows = (
            row for label, file in files.items() for row in _pictures(label, file, inputs[0], preparation)
        )
        yield from grouped(rows, inputs, preparation)
    else:
        reader = Reader(inputs, preparation, truncate)
        yield from grouped(
            (row for each in files.items() for row in _texts(*each, reader)), inputs, preparation
        )


def grouped(rows: Iterable[Row], inputs: Sequence[Input], preparation: Prepared) -> Iterator[Batch]:
    """Copies of its first row fill the last batch."""
    rows, size = iter(rows), inputs[0].shape[0]
    while group := list(itertools.islice(rows, size)):
        values, labels, files = zip(*group, strict=True)
        filled = np.stack([*values, *values[:1] * (size - len(group))])
        if isinstance(preparation, Tokenization):
            arrays = {each.name: filled[:, role_of(each.name, inputs)] for each in inputs}
            yield Batch(arrays, labels, files, filled[:, MASK] != 0)
        elif isinstance(preparation, Preparation):
            patch = preparation.patch
            yield Batch({inputs[0].name: images.patches(filled, patch) if patch else filled}, labels, files)
        else:
            yield Batch({TOKEN: filled}, labels, files)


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


def _texts(label: str, file: Path, reader: Reader) -> Iterator[Row]:
    if file.suffix.lower() in _ARRAYS:
        yield from (Row(row, f"{label}[{at}]", label) for at, row in enumerate(reader.rows_in(file)))
        return
    for at, (line, text) in enumerate(texts.in_file(file).items()):
        yield Row(reader.row(text, where=f"{file.name}:{line}"), f"{label}[{at}] {texts.shown(text)}", label)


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
