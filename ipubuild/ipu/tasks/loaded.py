"""What `ipubuild.load` returns: it runs a package from Python, on arrays, images or texts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ipubuild.core.errors import BuildError, prefixed, suggestion
from ipubuild.ipu.models.inputs import images, samples, texts
from ipubuild.ipu.models.inputs.preparation import Preparation, Tokenization, for_inputs
from ipubuild.ipu.models.inputs.samples import Array, Batch, Row
from ipubuild.ipu.models.inputs.texts import Encoder
from ipubuild.ipu.package.host import Input
from ipubuild.ipu.package.read import read
from ipubuild.ipu.sim.simulate import Simulator

Picture = str | os.PathLike[str] | Image.Image


class Model:
    """`logit_scale` and `logit_bias` are the checkpoint's in the package of a text tower, or else None."""

    def __init__(self, path: Path) -> None:
        package = read(path)
        self._path, self._inputs = path, package.program.host.inputs
        self._simulator: Simulator | None = Simulator(package)
        self._outputs = package.program.outputs
        shapes = {each.name: each.shape for each in self._inputs}
        self._preparation = found = for_inputs(package.preparation, shapes, str(path))
        self.logit_scale = found.logit_scale if isinstance(found, Tokenization) else None
        self.logit_bias = found.logit_bias if isinstance(found, Tokenization) else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._simulator = None

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """One run. The inputs and the outputs have the names and shapes that `ipubuild inspect` lists."""
        names = [each.name for each in self._inputs]
        if not isinstance(inputs, Mapping):
            raise BuildError(f"run takes a dict with an array for each input: {', '.join(names)}.")
        for name, given in inputs.items():
            is_empty = getattr(given, "size", None) == 0  # A package leaves out an empty input.
            if name not in names and not is_empty:
                raise BuildError(f"{self._path} has no input {name!r}. {suggestion(str(name), names)}")
        if missing := [name for name in names if name not in inputs]:
            raise BuildError(f"{self._path} also needs the input {' and '.join(missing)}.")
        (outputs,) = self._simulated([{each.name: _array(inputs[each.name], each) for each in self._inputs}])
        return outputs

    def images(self, pictures: Iterable[Picture]) -> Any:
        """An array with a row for each image, or for a package with several outputs a dict of such arrays."""
        preparation = self._preparation
        if not isinstance(preparation, Preparation):
            raise BuildError(f"{self._path} takes no images. {self._advice()}")
        listed = [pictures] if isinstance(pictures, str | os.PathLike | Image.Image) else pictures
        rows = (Row(_pixels(each, index, preparation)) for index, each in enumerate(listed))
        return self._by_row(list(samples.grouped(rows, self._inputs[0], preparation)))

    def texts(self, sentences: Iterable[str]) -> Any:
        """An array with a row for each text."""
        if not isinstance(self._preparation, Tokenization):
            raise BuildError(f"{self._path} takes no texts. {self._advice()}")
        listed = [sentences] if isinstance(sentences, str) else sentences
        rows = (Row(texts.token_ids(each, self._tokenizer)) for each in listed)
        return self._by_row(list(samples.grouped(rows, self._inputs[0], self._preparation)))

    @cached_property
    def _tokenizer(self) -> Encoder:
        assert isinstance(self._preparation, Tokenization)
        with prefixed(str(self._path)):
            return texts.compiled(self._preparation.tokenizer)

    def _advice(self) -> str:
        if self._preparation is None:
            return "Give its inputs to run()."
        return "Use images()." if isinstance(self._preparation, Preparation) else "Use texts()."

    def _simulated(self, batches: Sequence[dict[str, Array]]) -> Iterator[dict[str, Array]]:
        if self._simulator is None:
            raise BuildError(f"{self._path} was closed at the end of its `with`; load it again.")
        return self._simulator.run(batches)

    def _by_row(self, batches: list[Batch]) -> Any:
        results = list(self._simulated([batch.inputs for batch in batches]))
        if not results:  # No rows of this run are kept, but it gives the empty arrays their shapes.
            results = [{name: np.zeros(shape, np.float32) for name, shape in self._outputs.items()}]
        count = sum(len(batch.labels) for batch in batches)
        outputs = by_row(results, self._inputs[0].shape[0], count)
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))


def by_row(results: Sequence[Mapping[str, Array]], batch: int, count: int) -> dict[str, Array]:
    """The outputs of the runs of `count` images or texts, with a row for each and no axis of a single token.

    An output whose first axis is not the batch cannot be cut up. It is kept whole, with a row for each run.
    """

    def joined(parts: list[Array]) -> Array:
        if len(parts[0]) != batch:
            return np.stack(parts)[:count]
        rows = np.concatenate(parts)[:count]  # The rest are of the copies that filled the last batch.
        return rows[:, 0] if rows.ndim == 3 and rows.shape[1] == 1 else rows

    return {name: joined([result[name] for result in results]) for name in results[0]}


def _pixels(picture: Picture, index: int, preparation: Preparation) -> Array:
    if isinstance(picture, Image.Image):
        return images.pixel_values(picture, preparation, getattr(picture, "filename", "") or f"image {index}")
    if not isinstance(picture, str | os.PathLike):
        raise BuildError(f"image {index} is of type {type(picture).__name__}; give a path or a Pillow image")
    return images.pixel_values(Path(picture), preparation)


def _array(given: ArrayLike, taken: Input) -> Array:
    source = f"The input {taken.name}"
    with prefixed(f"{source} is not an array", (TypeError, ValueError)):
        array = np.asarray(given)
    if not np.can_cast(array.dtype, np.longdouble):
        raise BuildError(f"{source} holds {array.dtype} values; it takes real numbers.")
    if (array.shape or (1,)) != taken.shape:
        raise BuildError(f"{source} is {list(array.shape)}; the package takes {list(taken.shape)}.")
    stays_whole = array.dtype.kind in "biu" and taken.kind not in ("float", "mask")
    typed = array if stays_whole else array.astype(float)
    return samples.checked(typed.reshape(taken.shape), taken, source)
