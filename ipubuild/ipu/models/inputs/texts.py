"""Turns texts into tokens, and tokens into text."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import read_file

Text = str | Sequence[str]  # One, or a pair.
_SHOWN = 80  # Characters of a text.


class Tokenizer:
    """`content` is that of a `tokenizer.json`, and `length` the most tokens that the model takes."""

    def __init__(self, content: bytes, length: int) -> None:
        self._content, self._length = content, length
        self._compiled = cache(self._compile)
        self._compiled(False)

    def encode(self, text: Text, truncate: bool = False, where: str = "") -> NDArray[np.int64]:
        """Two rows: the tokens' ids, and their types. `where` is the text's place, for errors."""
        where = where and f" at {where}"
        tokens = self._encoded(text, False)
        if truncate and tokens.shape[1] > self._length:
            tokens = self._encoded(text, True)
        if not tokens.size:
            raise BuildError(f"The text {shown(text)}{where} has no tokens.")
        if (count := tokens.shape[1]) > self._length:
            raise (BuildError if truncate else _TooLong)(
                f"The text {shown(text)}{where} has {count:,} tokens, and the model takes {self._length:,}."
            )
        return tokens

    def decode(self, ids: Sequence[int]) -> str:
        with prefixed("The tokenizer cannot decode the model's tokens", Exception):
            return str(self._compiled(False)[0].decode(ids))

    def id_of(self, token: str) -> int | None:
        found: int | None = self._compiled(False)[0].token_to_id(token)
        return found

    def _encoded(self, text: Text, cuts: bool) -> NDArray[np.int64]:
        parts = [*text] if isinstance(text, tuple | list) and len(text) == 2 else [text]
        if not all(isinstance(each, str) for each in parts):
            raise BuildError(f"A text must be a string or a pair of strings, not {text!r:.60}.")
        tokenizer, takes_pairs = self._compiled(cuts)
        with prefixed(f"The text {text!a:.60} cannot be tokenized", Exception):
            "".join(map(str, parts)).encode()  # Python holds an argument's bad UTF-8 as lone surrogates.
            encoded = tokenizer.encode(text) if takes_pairs else tokenizer.encode(*parts)
        return np.array([encoded.ids, encoded.type_ids], np.int64)

    def _compile(self, cuts: bool) -> tuple[Any, bool]:
        """The library's tokenizer, and whether it takes a pair as one argument."""
        import tokenizers

        # Before version 1, the library raises a bare Exception, and a Tokenizer needs no compiling.
        with prefixed("the tokenizer cannot be used", Exception):
            content = self._content.decode()
            if cuts:
                cutting = {
                    "max_length": self._length,
                    "strategy": "LongestFirst",
                    "stride": 0,
                    "direction": "Right",
                }
                content = json.dumps(json.loads(content) | {"truncation": cutting})
            parsed = tokenizers.Tokenizer.from_str(content)
            return (parsed.compile(), True) if hasattr(parsed, "compile") else (parsed, False)


class _TooLong(BuildError):
    pass


@contextmanager
def advising(remedy: str) -> Iterator[None]:
    """Adds to the error of a text that is too long, as each caller asks to truncate in its own way."""
    try:
        yield
    except _TooLong as error:
        raise BuildError(f"{error} {remedy}") from None


def shown(text: Text) -> str:
    if not isinstance(text, str):
        return " with ".join(map(shown, text))
    return repr(text if len(text) <= _SHOWN else text[: _SHOWN - 3] + "...")


def in_file(file: Path) -> dict[int, Text]:
    """By the numbers of their lines. In a .tsv file, a tab parts a pair."""
    found: dict[int, Text] = {}
    for number, line in _lines(file).items():
        parts = [each.strip() for each in (line.split("\t") if file.suffix.lower() == ".tsv" else [line])]
        if parts[2:]:
            raise BuildError(f"{file}:{number} has {len(parts)} columns; give one text or two on each line")
        found[number] = parts if parts[1:] else parts[0]
    return found


def _lines(file: Path) -> dict[int, str]:
    """Those that are not blank."""
    try:
        content = read_file(file, may_be_pipe=True)
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8")
    except OSError as error:
        raise BuildError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BuildError(f"{file} is not UTF-8 text; the model takes a file with a sentence on each line")
    # Files that were joined have a byte order mark at the start of each.
    lines = (line.removeprefix("\ufeff") for line in re.split("\r\n?|\n", text))
    if found := {number: line for number, line in enumerate(lines, 1) if line.strip()}:
        return found
    raise BuildError(f"{file} has no sentences; put one on each line")
