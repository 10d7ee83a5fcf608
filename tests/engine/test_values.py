"""Arguments and results arrive as they were given, or the stage fails and says where."""

import dataclasses
import enum
import importlib
import random
import sys
from collections import Counter, OrderedDict, deque
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import attrs
import numpy as np
import pytest

from ipubuild import BuildError, Family, Stage, Target, Tool, Unkeyed
from ipubuild.core import codec
from ipubuild.core.key.resolver import CODEC_MODULES, Resolver
from ipubuild.core.run.values import load

T = TypeVar("T")


@attrs.frozen
class Op:
    n: Any


@attrs.frozen
class Square(Op):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class Cell:
    n: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Wide(Cell):
    extra: int


@attrs.frozen
class Private:
    _n: int
    _type: str = attrs.field(alias="sort")


@attrs.frozen
class Doubling:
    n: int = attrs.field(converter=lambda n: 2 * n)


@attrs.define
class Counting:
    n: int
    seen: int = attrs.field(init=False, default=0)


@attrs.frozen
class Box(Generic[T]):
    item: T


class Point(NamedTuple):
    x: int
    y: float


class Level(enum.IntEnum):
    LOW = 1


class Colour(enum.Enum):
    RED = "red"


class Name(str):
    pass


def changed(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


def circular():
    items = []
    items.append(items)
    return items


def exactly(value):
    """Text that differs if a value or any type in it does, apart from the order of dicts and sets."""
    if isinstance(value, dict):
        content = sorted((exactly(key), exactly(item)) for key, item in value.items())
    elif isinstance(value, list | tuple | frozenset):
        content = (sorted if isinstance(value, frozenset) else list)(map(exactly, value))
    elif isinstance(value, Op | Cell):
        content = [exactly(value.n), getattr(value, "extra", None)]
    else:
        content = [ascii(value), len(value) if isinstance(value, str) else 0]
    return f"{type(value).__name__}({', '.join(map(str, content))})"


def keyed(**arguments):
    resolver = Resolver(SimpleNamespace(code=None), None)
    inputs = {name: resolver.resolve(value, name) for name, value in arguments.items()}
    return inputs, repr(sorted(resolver.job.manifest.items()))


def as_argument(value, annotation):
    return load(keyed(v=value)[0]["v"], annotation, None, None, "v")


def as_result(value, annotation):
    return codec.decode(codec.encode(value, annotation, "v"), annotation, "v")


SCALARS = [None, True, 0, 1, 1.0, -0.0, 0.0, float("nan"), float("-inf"), 2**70, "", "1", "\0", "\ud800"]
SCALARS += ["\ud83d\ude00", "\U0001f600", b"", b"\0", Level.LOW, Colour.RED, Name("1")]
KEYS = ["", "1", "a", "a.b", "a/b", "..", "_at", "_bytes", "_array", "_type", "shape"]
OTHER_KEYS = [1, 10, True, None, 1.5, Level.LOW, Colour.RED, (1, 2), b"k"]


def awkward(rng, depth=3):
    """A value, and an annotation that names each of its types or a base of it."""
    form = rng.choice(["scalar", "scalar", "list", "dict", "keys", "set", "class"]) if depth else "scalar"
    if form == "scalar":
        value = rng.choice(SCALARS)
        return value, type(value)
    if form == "set":
        return frozenset(rng.sample([1, 10, 9], 2)), frozenset[int]
    if form == "class":
        n = rng.choice([1, "1", b"1", {"_at": 0, "_bytes": 1}])
        return rng.choice([(Op(n), Op), (Square(n), Op), (Cell(n), Cell), (Wide(n, 1), Cell | Op)])
    (first, kind), (second, other) = awkward(rng, depth - 1), awkward(rng, depth - 1)
    if form == "list":
        return rng.choice([([first], list[kind]), ((first, second), tuple[kind, other])])
    keys = rng.sample(KEYS if form == "dict" else [*OTHER_KEYS, "1"], rng.randrange(3))
    return dict.fromkeys(keys, first), dict[type(keys[0]) if len({*map(type, keys)}) == 1 else Any, kind]


@pytest.mark.parametrize("cross", [as_argument, as_result])
def test_random_values_arrive_unchanged_or_are_refused(cross):
    rng, arrived = random.Random(0), 0
    for _ in range(1000):
        value, annotation = awkward(rng)
        if cross is as_result and "Any" in str(annotation) and "Colour" in exactly(value):
            continue  # Only an annotation can restore an enum in a result.
        try:
            found = cross(value, annotation)
        except BuildError:
            continue
        assert exactly(found) == exactly(value), annotation
        arrived += 1
    assert arrived > 700


def test_random_values_that_differ_have_different_keys():
    rng, seen = random.Random(1), {}
    for _ in range(3000):
        value = awkward(rng)[0]
        try:
            key = keyed(v=value)[1]
        except BuildError:
            continue
        assert seen.setdefault(key, exactly(value)) == exactly(value)
    assert len(seen) > 500


def test_an_argument_is_not_keyed_as_an_entry_of_another():
    assert keyed(**{"a.b": 1})[1] != keyed(a={"b": 1})[1]


@pytest.mark.parametrize("cross", [as_argument, as_result])
@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        ({"a": [Square(1), Op(1)]}, dict[str, list[Op]]),
        (Wide(1, 2), Cell),
        (Box(Square(1)), Box[Op]),
        (Private(1, "x"), Private),
        (Counting(1), Counting),
        (Point(1, 2.0), Point),
        (Counter({2: 1}), Counter[int]),
        ({9: "a", 10: "b"}, dict[int, str]),
        ({"_type": "Op"}, dict[str, str] | int),
        ({"_at": [0], "b": b"x", "c": {"_at": 0, "_bytes": 1}}, Any),
    ],
)
def test_these_arrive_as_they_were(cross, value, annotation):
    assert repr(cross(value, annotation)) == repr(value)


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (Doubling(1), Doubling),
        (changed(Counting(1), seen=5), Counting),
        ({1: "a", "1": "b", None: "c", (1, 2): "d"}, Any),
        (OrderedDict(b=1, a=2), Any),
        ([Level.LOW, Point(1, 2.0), Name("a"), Counter("a")], Any),
        (Op(frozenset({(1, 2)})), Op),
        ([{"_type": "Op", "n": 1}], list[dict | Op]),
    ],
)
def test_an_argument_needs_no_more_help_than_this(value, annotation):
    found = as_argument(value, annotation)
    assert found == value
    assert exactly(found) == exactly(value)


@pytest.mark.parametrize(
    ("value", "annotation", "words"),
    [
        ({"a": {1: 2}}, Any, r"v\['a'\]\[1\]: the key would become a string"),
        ({1: 2, "1": 3}, dict[int | str, int], "the key would become a string"),
        ({Colour.RED: 1, "red": 2}, Any, "another key"),
        ({None: 1, 2: 2}, dict[int | None, int], "cannot be sorted"),
        ({(1, 2): 1}, Any, "cannot be a key"),
        ([OrderedDict(b=1, a=2)], Any, r"v\[0\].*lose its order"),
        (deque([1], maxlen=2), deque[int], "attribute 'maxlen'"),
        (Op(np.ma.masked_array([1], [True])), Op, r"v\.n: a MaskedArray"),
        (np.datetime64(1, "ns"), Any, "datetime64"),
        (Doubling(1), Doubling, "another 'n'"),
        (changed(Counting(1), seen=5), Counting, "another 'seen'"),
        (changed(Name("a"), origin=1), Any, "attribute 'origin'"),
        (Path("a"), Path | str, "would come back"),
        ([1, 1], set[int] | list[int], "would come back"),
        ({"_type": "Op", "n": 1}, dict | Op, "name of a class"),
        ("1.5", float, "expected float"),
        (2**53 + 1, float, "no float"),
        ((1, 2, 3), tuple[int, int], "expected 2 items"),
        ("ab", list[str], "expected a list"),
        pytest.param(10**5000, int, "Cannot encode v", id="huge"),
        (circular(), Any, "circular"),
    ],
)
def test_a_result_that_would_change_is_refused(value, annotation, words):
    with pytest.raises(BuildError, match=words):
        as_result(value, annotation)


@pytest.mark.parametrize(
    ("value", "annotation", "words"),
    [
        ({"a": "bc"}, dict[str, list[str]], r"expected a list.* @ v\['a'\]"),
        ({"a": 1}, tuple[str], "expected a list"),
        ({1: "a", "1": "b"}, dict[str, str], "v has two keys"),
        ([type("Local", (Op,), {})(1)], list[Op], r"v\[0\] is a .*Local"),
        (changed(Name("a"), origin=1), Name, "attribute 'origin'"),
        ([np.zeros(1)], Any, r"v\[0\] is a ndarray"),
        (circular(), Any, "v is circular"),
        (Unkeyed([lambda: 1]), Any, "v cannot be sent"),
    ],
)
def test_an_argument_that_would_change_is_refused(value, annotation, words):
    with pytest.raises(BuildError, match=words):
        as_argument(value, annotation)


@pytest.mark.parametrize(
    ("value", "annotation", "data"),
    [
        (Op(1), Op, b'{"n":1}'),
        (Square(1), Op, b'{"_type":"Square","n":1}'),
        ({10: 1, 9: 2}, dict[int, float], b'{"9":2.0,"10":1.0}'),
        ({"_at": 0}, Any, b'{"_at":0}'),
        ([Point(1, 2), {9, 10}, Colour.RED, Path("a"), np.int8(1)], Any, b'[[1,2.0],[10,9],"red","a",1]'),
        (range(2), list[int], b"[0,1]"),
        (Box(1), Box[float], b'{"item":1.0}'),
        ("a", int, b'"a"'),
    ],
)
def test_released_encodings_keep_their_bytes(value, annotation, data):
    assert codec.encode(value, annotation) == data


def test_every_module_of_the_codec_is_in_the_key():
    found = {f"ipubuild.core.codec.{path.stem}" for path in Path(codec.__file__).parent.glob("[a-z]*.py")}
    assert found and found <= set(CODEC_MODULES)


BASES = """
import dataclasses, attrs

@attrs.frozen
class Op:
    _n: int

@dataclasses.dataclass
class Cell:
    n: int
"""
KINDS = """
import dataclasses, attrs
from bases import Cell, Op

@attrs.frozen
class Square(Op): ...

@attrs.frozen
class Cube(Op): ...

@dataclasses.dataclass
class Wide(Cell):
    extra: int

def square() -> Op: return Square(3)

def exact() -> Square: return Square(3)
def wide() -> list[Cell]: return [Wide(1, 2)]
def unannotated(): return Square(3)
"""
SHOW = """
from pathlib import Path
from bases import Cell, Op

def op(v: Op) -> str: return repr(v)
def cells(v: list[Cell]) -> str: return repr(v)
def anything(v) -> str: return repr(v)
def listing(v: dict[str, Path]) -> str: return repr(list(v["a"].iterdir()))

def empty() -> Path:
    Path("x").mkdir()
    return Path("x")

def headers(): return {"a": {"_at": 0, "_bytes": 1}, "b": {"c": b"xyz"}}
def colliding(): return {"a/b": 1, "a": {"b": 2}}
def numbered(): return {"a": {1: 2}}
"""


@pytest.fixture
def kinds(folder, monkeypatch):
    folder.write({"bases.py": BASES, "kinds.py": KINDS, "blind.py": SHOW, "show.py": f"import kinds\n{SHOW}"})
    monkeypatch.syspath_prepend(folder.root)
    yield importlib.import_module("kinds")
    del sys.modules["kinds"], sys.modules["bases"]


def shown(folder, function, value):
    folder.build(Target("t", {"out": Stage("t/s", function, {"v": value})}))
    return folder.read("build/t/out")


def test_a_subclass_arrives_if_the_stage_imports_it_and_is_refused_if_not(folder, kinds):
    made = [
        Stage("t/m", f"kinds:{name}", split=split)
        for name in ("square", "exact", "unannotated")
        for split in (False, True)
    ]
    for value in kinds.Square(3), *made:
        assert shown(folder, "show:op", value) == "Square(_n=3)"
        with pytest.raises(BuildError, match=r"Square.*import"):
            shown(folder, "blind:op", value)
    assert shown(folder, "show:op", kinds.Cube(3)) == "Cube(_n=3)"
    assert shown(folder, "show:op", Unkeyed(kinds.Cube(4))) == "Cube(_n=4)"
    with pytest.raises(BuildError, match="kinds"):
        shown(folder, "blind:op", Unkeyed(kinds.Cube(4)))
    for value in [kinds.Wide(1, 2)], Stage("t/m", "kinds:wide"):
        assert shown(folder, "show:cells", value) == "[Wide(n=1, extra=2)]"
    assert shown(folder, "blind:anything", kinds.Square(3)) == "{'_n': 3}"


def test_a_dict_that_looks_like_a_header_reaches_stages_and_members(folder, kinds):
    headers = Stage("t/m", "blind:headers")
    family = Family("t/f", headers, lambda key, entry: Stage(f"t/{key}", "blind:anything", {"v": entry}))
    assert shown(folder, "blind:anything", headers) == "{'a': {'_at': 0, '_bytes': 1}, 'b': {'c': b'xyz'}}"
    assert shown(folder, "blind:anything", family) == repr(
        {"a": "{'_at': 0, '_bytes': 1}", "b": "{'c': b'xyz'}"}
    )


def test_an_empty_folder_arrives_as_one(folder, kinds):
    assert shown(folder, "blind:listing", {"a": Stage("t/m", "blind:empty")}) == "[]"


@pytest.mark.parametrize(
    ("function", "words"), [("colliding", "both named 'a/b'"), ("numbered", r"result\['a'\]\[1\]")]
)
def test_a_split_result_that_would_change_fails_its_stage(folder, kinds, function, words):
    with pytest.raises(BuildError, match=words):
        shown(folder, "blind:anything", Stage("t/m", f"blind:{function}", split=True))


@pytest.mark.parametrize("name", ["~nobody9/x", "./" + "b" * 300], ids=["user", "long"])
def test_a_tool_that_cannot_be_looked_for_is_a_clear_error(folder, kinds, name):
    with pytest.raises(BuildError, match=r"no home folder is known|Cannot look for the tool"):
        shown(folder, "blind:anything", Tool(name))
