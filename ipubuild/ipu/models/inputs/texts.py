"""Turns sentences into a text tower's input."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import read_file

Encoder = Callable[[str], list[int]]


def compiled(tokenizer: bytes) -> Encoder:
    """`tokenizer` is the content of a `tokenizer.json`."""
    from tokenizers import Tokenizer

    # Before version 1, the library raises a bare Exception, and a Tokenizer encodes without being compiled.
    with prefixed("the tokenizer cannot be used", Exception):
        parsed = Tokenizer.from_str(tokenizer.decode())
        ready = parsed.compile() if hasattr(parsed, "compile") else parsed
    return lambda text: ready.encode(text).ids


def token_ids(text: str, tokenizer: Encoder) -> NDArray[np.int64]:
    if not isinstance(text, str):
        raise BuildError(f"A text must be a string, not {text!r:.60}.")
    with prefixed(f"The text {text!a:.60} cannot be tokenized", Exception):
        text.encode()  # Python holds the bytes of an argument that is not UTF-8 as lone surrogates.
        return np.array(tokenizer(text), np.int64)


def sentences(file: Path) -> list[str]:
    """One for each line that is not blank, without the space around it."""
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
    lines = (line.removeprefix("\ufeff").strip() for line in re.split("[\r\n]", text))
    if found := [line for line in lines if line]:
        return found
    raise BuildError(f"{file} has no sentences; put one on each line")
