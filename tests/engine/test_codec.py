import numpy as np
import pytest
from attrs import frozen
from numpy.typing import NDArray

from ipubuild import BuildError
from ipubuild.core import codec


@frozen
class Copy:
    size: int


@frozen
class Compute:
    size: int


@frozen
class Program:
    steps: tuple[Copy | Compute, ...]
    names: frozenset[str]
    scale: float
    code: bytes
    tables: dict[str, NDArray[np.int32]]


def program(tables, scale=1.0):
    return Program((Copy(1), Compute(1)), frozenset("abcdef"), scale, b"\0odd", tables)


def test_a_value_comes_back():
    table = np.arange(6, dtype=np.int32).reshape(2, 3)
    found = codec.decode(codec.encode(program({"a": table, "none": table[:0]})), Program)
    assert (found.steps, found.names, found.code) == ((Copy(1), Compute(1)), frozenset("abcdef"), b"\0odd")
    assert np.array_equal(found.tables["a"], table) and found.tables["none"].shape == (0, 3)


def test_equal_values_have_equal_bytes():
    table = np.arange(6, dtype=np.int32).reshape(2, 3)
    turned = np.asfortranarray(table).astype(">i4")
    first = codec.encode(program({"a": table, "b": table + 1}))
    assert first == codec.encode(program({"b": table + 1, "a": turned}, scale=1))
    assert b'["a","b","c","d","e","f"]' in first


@pytest.mark.parametrize(
    "plain, message",
    [({"size": 1.5}, "expected int"), ({"size": 1, "sise": 1}, "Did you mean 'size'"), ({}, "missing")],
)
def test_a_wrong_shape_gets_its_path(plain, message):
    with pytest.raises(BuildError, match=rf"{message}.* @ recipe\[0\]"):
        codec.structure([plain], list[Copy], "recipe")
