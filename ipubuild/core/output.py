"""Keeps a fault in printing from ending a command. Internal."""

import io
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any


def protect_standard_streams() -> None:
    """From now on, output that has lost its reader is dropped, and what cannot be encoded is escaped.

    doit already holds these streams, so they are changed in place, at the layer that all writes reach.
    """
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            raw: Any = getattr(stream.buffer, "raw", stream.buffer)  # `python -u` has no buffer in between.
            raw.write = partial(_write, raw)
            stream.reconfigure(errors="backslashreplace")


def print_error(message: str) -> None:
    sys.stderr.write(f"error: {message.rstrip()}\n")


def printable(text: str) -> str:
    """Escapes the bytes of a file's name that are not UTF-8, as the standard streams do."""
    return text.encode(errors="backslashreplace").decode()


def _write(raw: Any, data: bytes) -> Any:
    try:
        return type(raw).write(raw, data)
    except ConnectionError:  # A broken pipe, or the socket that some shells use for one.
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), raw.fileno())  # Programs that we start later inherit it.
        return len(data)
