"""Module paths, such as `encoder/layer.{0..11}/attention`, in which braces stand for several modules."""

import re
from collections.abc import Iterable
from itertools import takewhile

Module = tuple[str, ...]


def parts(name: str) -> Module:
    """Splits a dotted name. An index stays with its list, as in `layer.0`."""
    return tuple(filter(None, re.split(r"\.(?![0-9]+(?:\.|$))", name)))


def common(modules: Iterable[Module]) -> Module:
    """Finds the innermost module that contains them all."""
    levels = takewhile(lambda level: len({*level}) == 1, zip(*modules, strict=False))
    return tuple(level[0] for level in levels)


def of_loop(name: str, count: int) -> Module:
    """Gives a path to a Repeat that has only its name, such as `encoder.{0..26}`."""
    *outer, own = parts(name) or [name]
    return *outer, f"{own}.{{0..{count - 1}}}" if count > 1 else own


def of_name(name: str, loop: str, count: int) -> Module:
    """Gives a path to an operation that has only its name. `loop` is the Repeat that it is in, if any."""
    if not loop:
        return parts(name)
    return *of_loop(loop, count), *parts("" if name == loop else name.removeprefix(f"{loop}."))


def is_spelled_by(module: Module, name: str) -> bool:
    """Tells whether a name starts with the module's path, or with that of the first layer in a range."""
    first = re.sub(r"\{([0-9]+)\.\.[0-9]+}", r"\1", "/".join(module))
    words = re.findall(r"\w+", first)
    return re.findall(r"\w+", name)[: len(words)] == words
