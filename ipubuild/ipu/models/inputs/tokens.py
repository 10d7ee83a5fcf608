"""Makes a text model's rows, of texts or of files of token ids."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.ipu.models.inputs.arrays import checked, read_arrays
from ipubuild.ipu.models.inputs.preparation import (
    IDS,
    MASK,
    POSITIONS,
    TYPES,
    Generation,
    Tokenization,
    role_of,
)
from ipubuild.ipu.models.inputs.texts import Text, Tokenizer
from ipubuild.ipu.package.decoding import TOKEN
from ipubuild.ipu.package.host import Input
from ipubuild.ipu.package.steps import Array


class Reader:
    """A decoder's row is a text's ids. Another model's has an array for each role, padded on the right.

    `source` is what errors call the holder of the tokenizer.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        preparation: Tokenization | Generation,
        truncate: bool = False,
        source: str = "the package",
    ) -> None:
        self._source = source
        self._preparation, self._truncate = preparation, truncate or preparation.truncate
        if isinstance(preparation, Generation):
            self._inputs, self._length = [each for each in inputs if each.name == TOKEN], preparation.context
        else:
            self._inputs, self._length = [*inputs], inputs[0].shape[1]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._preparation.tokenizer is None:
            raise BuildError(
                f"{self._source} has no tokenizer. Give token ids, or name one in its rule's [text]."
            )
        with prefixed(self._source):
            return Tokenizer(self._preparation.tokenizer, self._length)

    def row(self, text: Text, truncate: bool = False, where: str = "") -> Array:
        ids, types = self.tokenizer.encode(text, truncate or self._truncate, where)
        return self._padded({IDS: ids, TYPES: types})

    def rows_in(self, file: Path) -> list[Array]:
        arrays = read_arrays(file, [each.name for each in self._inputs])
        shape, length = arrays[self._inputs[0].name].shape, self._length
        is_decoder = isinstance(self._preparation, Generation)
        fits = len(shape) in (1, 2) and (shape[-1] <= length if is_decoder else shape[-1] == length)
        for each in self._inputs:
            if not fits or arrays[each.name].shape != shape:
                wanted = f"token ids as [N, {'at most ' * is_decoder}{length}]"
                raise BuildError(f"{file} holds {list(arrays[each.name].shape)}; the model takes {wanted}")
        given = {
            role_of(each.name, self._inputs): np.atleast_2d(checked(arrays[each.name], each, file))
            for each in self._inputs
        }
        return [
            self._padded({role: each[at] for role, each in given.items()}) for at in range(len(given[IDS]))
        ]

    def _padded(self, given: dict[int, Array]) -> Array:
        if isinstance(self._preparation, Generation):
            return given[IDS]
        count, rows = len(given[IDS]), np.zeros((POSITIONS + 1, self._length), np.int64)
        rows[IDS], rows[MASK, :count] = self._preparation.pad_id, 1
        rows[POSITIONS] = self._preparation.first_position + np.arange(self._length)
        for role, values in given.items():
            rows[role, :count] = values
        return rows
