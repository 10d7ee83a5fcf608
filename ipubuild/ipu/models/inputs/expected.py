"""Right outputs from elsewhere. For each input file there is one of what `ipubuild run` should write."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.inputs.arrays import read_arrays
from ipubuild.ipu.models.inputs.samples import Array, Batch

Shapes = Mapping[str, tuple[int, ...]]


def for_batches(
    batches: Sequence[Batch], files: Mapping[str, Path], outputs: Shapes, images: int
) -> list[dict[str, Array]]:
    """`files` goes by the names of the input files. `images` is how many share one run's `outputs`, or 1."""
    for name, shape in outputs.items():
        if shape[0] % images:
            raise BuildError(
                f"{name} is {list(shape)}, so expected outputs cannot be matched to {images} images"
            )
    shapes = {name: (rows // images, *rest) for name, (rows, *rest) in outputs.items()}
    counts = Counter(name for batch in batches for name in batch.files)
    parts = {name: _parts(files[name], name, count, shapes) for name, count in counts.items()}
    rows = [[next(parts[name]) for name in batch.files] for batch in batches]
    return [{output: np.concatenate([row[output] for row in each]) for output in shapes} for each in rows]


def _parts(file: Path, given: str, count: int, shapes: Shapes) -> Iterator[dict[str, Array]]:
    """Axes of size 1 may be left out."""
    arrays, split = read_arrays(file, list(shapes)), {}
    for name, (rows, *rest) in shapes.items():
        array, wanted = arrays[name], [count * rows, *rest]
        forms = [[size for size in shape if size > 1] for shape in (wanted, [count, rows, *rest])]
        if list(array.squeeze().shape) not in forms:
            raise BuildError(f"{file} holds {list(array.shape)} for {name}, and {given} gives {wanted}")
        if not (array < np.inf).all():
            raise BuildError(f"{file} holds a NaN or an infinity for {name}, which no output can match")
        split[name] = array.reshape(count, rows, *rest)
    return ({name: array[index] for name, array in split.items()} for index in range(count))
