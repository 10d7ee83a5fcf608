"""What `ipubuild.load` returns: it runs a package from Python, on arrays, images, texts or prompts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from attrs import evolve
from numpy.typing import ArrayLike
from PIL import Image

from ipubuild.core.errors import BuildError, prefixed, suggestion
from ipubuild.ipu.models.inputs import images, pooling, samples, texts
from ipubuild.ipu.models.inputs.arrays import checked
from ipubuild.ipu.models.inputs.preparation import Generation, Preparation, Tokenization, for_inputs
from ipubuild.ipu.models.inputs.samples import Array, Batch, Row
from ipubuild.ipu.models.inputs.tokens import Reader
from ipubuild.ipu.package.decoding import LOGITS, TOKEN
from ipubuild.ipu.package.host import Input
from ipubuild.ipu.package.read import read
from ipubuild.ipu.sim.simulate import Simulator
from ipubuild.ipu.tasks import generation

Picture = str | os.PathLike[str] | Image.Image


class Model:
    """`logit_scale` and `logit_bias` are the checkpoint's in the package of a text tower, or else None."""

    def __init__(self, path: Path, refill: bool = False) -> None:
        package = read(path)
        self._path, self._inputs = path, package.program.host.inputs
        self._simulator: Simulator | None = Simulator(package, refill)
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
        """One run. The inputs and the outputs have the names and shapes that `ipubuild inspect` lists.

        A decoder takes `input_ids` of `[1, tokens]` alone, and gives the logits after each token.
        """
        taken = self._inputs
        if isinstance(self._preparation, Generation) and isinstance(inputs, Mapping):
            taken = (self._sequence(inputs.get(TOKEN), self._preparation.context),)
        names = [each.name for each in taken]
        if not isinstance(inputs, Mapping):
            raise BuildError(f"run takes a dict with an array for each input: {', '.join(names)}.")
        for name, given in inputs.items():
            is_empty = getattr(given, "size", None) == 0  # A package leaves out an empty input.
            if name not in names and not is_empty:
                raise BuildError(f"{self._path} has no input {name!r}. {suggestion(str(name), names)}")
        if missing := [name for name in names if name not in inputs]:
            raise BuildError(f"{self._path} also needs the input {' and '.join(missing)}.")
        (outputs,) = self._open().run([{each.name: _array(inputs[each.name], each) for each in taken}])
        return outputs

    def images(self, pictures: Iterable[Picture]) -> Any:
        """An array with a row for each image, or for a package with several outputs a dict of such arrays."""
        preparation = self._preparation
        if not isinstance(preparation, Preparation):
            raise BuildError(f"{self._path} takes no images. {self._advice()}")
        listed = [pictures] if isinstance(pictures, str | os.PathLike | Image.Image) else pictures
        rows = (Row(_pixels(each, index, preparation)) for index, each in enumerate(listed))
        return self._by_row(list(samples.grouped(rows, self._inputs, preparation)))

    def texts(self, sentences: Iterable[texts.Text], truncate: bool = False) -> Any:
        """An array with a row for each text, or pair of texts. `truncate` cuts those that are too long."""
        if not isinstance(self._preparation, Tokenization):
            raise BuildError(f"{self._path} takes no texts. {self._advice()}")
        listed = [sentences] if isinstance(sentences, str) else sentences
        with texts.advising("Pass truncate=True to cut it."):
            rows = [Row(self._reader.row(each, truncate)) for each in listed]
        return self._by_row(list(samples.grouped(rows, self._inputs, self._preparation)))

    def generate(self, prompt: str | ArrayLike, max_new_tokens: int) -> Any:
        """Continues greedily. For a text it gives the new text, and for token ids a list of the new ids."""
        with self._open().lock():
            new = [*self._tokens(prompt, max_new_tokens)]
        return self._reader.tokenizer.decode(new) if isinstance(prompt, str) else new

    def stream(self, prompt: str | ArrayLike, max_new_tokens: int) -> Iterator[Any]:
        """What `generate` gives, as it comes: pieces of text, or ids."""
        new = self._tokens(prompt, max_new_tokens)
        return generation.pieces(new, self._reader.tokenizer) if isinstance(prompt, str) else new

    def _tokens(self, prompt: str | ArrayLike, count: int) -> Iterator[int]:
        """After a text, the end token is left out."""
        if not isinstance(settings := self._preparation, Generation):
            raise BuildError(f"{self._path} is no decoder: its rule has no [generate]. {self._advice()}")
        given = self._reader.tokenizer.encode(prompt)[0] if isinstance(prompt, str) else prompt
        ids = generation.checked(given, count, settings, self._outputs[LOGITS][-1])
        new = generation.tokens(self._open(), ids, count, settings.end_tokens)
        return (each for each in new if not (isinstance(prompt, str) and each in settings.end_tokens))

    @cached_property
    def _reader(self) -> Reader:
        assert isinstance(self._preparation, Tokenization | Generation)
        return Reader(self._inputs, self._preparation, source=str(self._path))

    def _sequence(self, given: Any, context: int) -> Input:
        """A decoder's input, for so many tokens as it is given."""
        with prefixed(f"The input {TOKEN} is not an array", (TypeError, ValueError)):
            shape = (1, 1) if given is None else np.shape(given)
        if shape[:-1] != (1,) or not 0 < shape[1] <= context:
            raise BuildError(f"The input {TOKEN} is {list(shape)}; the package takes [1, at most {context}].")
        return next(evolve(each, shape=shape) for each in self._inputs if each.name == TOKEN)

    def _advice(self) -> str:
        if self._preparation is None:
            return "Give its inputs to run(). For texts, its rule needs a tokenizer."
        methods = {Preparation: "images", Tokenization: "texts", Generation: "generate"}
        return f"Use {methods[type(self._preparation)]}()."

    def _open(self) -> Simulator:
        if self._simulator is None:
            raise BuildError(f"{self._path} was closed at the end of its `with`; load it again.")
        return self._simulator

    def _by_row(self, batches: list[Batch]) -> Any:
        running = zip(batches, self._open().run([batch.inputs for batch in batches]), strict=True)
        results = [pooling.pooled(outputs, batch.mask, self._preparation) for batch, outputs in running]
        if not results:  # No rows of this run are kept, but it gives the empty arrays their shapes.
            shapes = pooling.shapes(self._outputs, self._inputs[0].shape, self._preparation)
            results = [{name: np.zeros(shape, np.float32) for name, shape in shapes.items()}]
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
    return checked(typed.reshape(taken.shape), taken, source)
