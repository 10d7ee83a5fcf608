"""Keeps the results of pure functions, so that a plan works out only what the plans before it have not.

A search plans one graph hundreds of times, and each edit changes the layouts of only a few operators.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import attrs
import numpy as np
from attrs import define, field

P = ParamSpec("P")
T = TypeVar("T")
_CONTAINERS = np.ndarray, list, tuple
_ENTRY_BYTES = 1024  # A guess at an entry's key and objects.


@define
class Results:
    """It forgets them all when they come to more than `capacity` bytes."""

    capacity: int = 128 << 20
    known: dict[Hashable, Any] = field(factory=dict)
    _size: int = 0
    _counted: set[int] = field(factory=set)  # The ids of the arrays that own the memory of others.

    def keep(self, key: Hashable, result: Any) -> None:
        self.known[key] = result
        self._size += _ENTRY_BYTES
        parts = attrs.astuple(result, recurse=False) if attrs.has(type(result)) else result
        for part in parts if isinstance(parts, tuple) else [parts]:
            if isinstance(part, np.ndarray):
                part.flags.writeable = False
                owner = part.base if isinstance(part.base, np.ndarray) else part
                self._size += owner.nbytes * (id(owner) not in self._counted)
                self._counted.add(id(owner))
        if self._size > self.capacity:
            self.forget()

    def forget(self) -> None:
        self.known, self._size, self._counted = {}, 0, set()


RESULTS = Results()


def remembered(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that reads nothing but its arguments. Callers share a result, and must not change it.

    Arguments must be hashable, or else arrays, lists of what is hashable, or named tuples of those.
    """

    @wraps(function)
    def recall(*args: P.args, **kwargs: P.kwargs) -> T:
        key = function, _by_content(args), *kwargs.items()
        result: T = RESULTS.known.get(key, key)
        if result is key:
            RESULTS.keep(key, result := function(*args, **kwargs))
        return result

    return recall


def _by_content(arguments: tuple[Any, ...]) -> Hashable:
    return tuple([_content(each) if isinstance(each, _CONTAINERS) else each for each in arguments])


def _content(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.dtype, container.shape, container.tobytes()
    return _by_content(container) if hasattr(container, "_fields") else tuple(container)
