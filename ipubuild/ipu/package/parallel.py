"""Works on a program's steps side by side. Most of the work is in numpy, which lets other threads run."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ipubuild.core.host import cores

T = TypeVar("T")
_MOST_THREADS = 4  # More would only wait for the interpreter's lock.


def on_every_core(work: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """It is like `map`, and so raises the error of the first item that fails."""
    with ThreadPoolExecutor(min(cores(), _MOST_THREADS)) as pool:
        return list(pool.map(work, *arguments))
