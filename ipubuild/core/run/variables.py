"""Gives a traced function each environment variable that it asks for, and has that join its key."""

import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ipubuild.core.trace.messages import USES_PLACE, tell

_settled: set[str] = set()  # The variables that the build's own environment has no more say in.
_asked: list[str] = []


class _ListedText(str):
    """A name that came from listing the environment, as a copy of it does. That asks for nothing."""


class _ListedBytes(bytes):
    """The same, for `os.environb`."""


def lend(available: Mapping[str, str], fixed: Collection[str]) -> None:
    """From now on `os.environ` looks in `available` for a name that is not `fixed`."""

    def ask(name: str) -> None:
        if name not in _settled and "\0" not in name:
            _settled.add(name)
            _asked.append(name)
            tell(f"variable {name}")
            if name in available:
                os.environ[name] = available[name]
            else:
                os.environ.pop(name, None)

    class Lending(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, key: Any) -> Any:
            if isinstance(key, str | bytes) and not isinstance(key, _ListedText | _ListedBytes):
                ask(name := os.fsdecode(key))
                if name in ("PWD", "TMPDIR"):
                    tell(USES_PLACE)
            return super().__getitem__(key)

        def __setitem__(self, key: Any, value: Any) -> None:
            super().__setitem__(key, value)
            _settled.add(os.fsdecode(key))

        def __delitem__(self, key: Any) -> None:
            self[key]
            super().__delitem__(key)

        def __iter__(self) -> Iterator[Any]:
            for key in super().__iter__():
                listed = _ListedText if isinstance(key, str) else _ListedBytes
                yield key if os.fsdecode(key) in _settled else listed(key)

    _settled.update(fixed)
    os.environ.__class__ = os.environb.__class__ = Lending


def asked() -> dict[str, str]:
    return {name: os.environ[name] for name in _asked if name in os.environ}


def offer(name: str, value: str) -> None:
    """Sets a variable until the function asks for the real one. An untraced function has that already."""
    if _settled and name not in _settled:
        os.environ[name] = value
        _settled.discard(name)
