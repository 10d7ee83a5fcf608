"""Keeps what is worked out from a module of ipubuild's beside its bytecode, for all projects to use."""

import marshal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import TypeVar, cast

from blake3 import blake3

T = TypeVar("T")


def kept(module: Path, suffix: str, basis: tuple[str | bytes, ...], work_out: Callable[[], T]) -> T:
    """`basis` is all that the result depends on. The file starts with a digest of that and of the rest."""

    def digest(content: bytes) -> bytes:
        return blake3(MAGIC_NUMBER + marshal.dumps((basis, content), 2)).digest()

    file = module.parent / "__pycache__" / f"{module.stem}.{sys.implementation.cache_tag}.{suffix}.pyc"
    with suppress(OSError):
        data = file.read_bytes()
        if data[: blake3.digest_size] == digest(content := data[blake3.digest_size :]):
            return cast(T, marshal.loads(content))
    result = work_out()
    if not sys.dont_write_bytecode and not sys.pycache_prefix:
        content = marshal.dumps(result)  # type: ignore[arg-type]
        SourceFileLoader("", "").set_data(str(file), digest(content) + content)
    return result
