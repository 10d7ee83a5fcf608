"""Says how two outputs of a stage differ, in that stage's terms."""

import difflib
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ipubuild.core import changes, codec
from ipubuild.core.declare.compiler import Compiler, returned
from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import and_more
from ipubuild.core.store.blob import Blob, Tree, leaves
from ipubuild.core.typeinfo import numpy_class

MOST = 12  # Lines for each output.
MOST_OUTPUTS = 4
WIDTH = 240
LONGEST_TEXT = 4 << 20
Reader = Callable[[Blob], Path]
_ABSENT = object()


def of_outputs(
    compilers: Sequence[Compiler], stage: Stage, a: Tree, b: Tree, read_a: Reader, read_b: Reader
) -> list[str]:
    ours, theirs = dict(leaves(a)), dict(leaves(b))
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    lines = []
    for name in names[:MOST_OUTPUTS]:
        x, y = ours.get(name), theirs.get(name)
        if x is None or y is None:
            found = ["added" if x is None else "removed"]
        elif x.kind != y.kind or x.kind == "link":
            found = [" -> ".join(_kind(blob) for blob in (x, y))]
        elif x.kind == "value":
            found = _of_encoded(compilers, stage, name, read_a(x).read_bytes(), read_b(y).read_bytes())
        else:
            found = of_files(compilers, read_a(x), read_b(y))
        lines += titled(name, found)
    return lines + and_more(names, MOST_OUTPUTS, "outputs")


def of_files(compilers: Sequence[Compiler], a: Path, b: Path) -> list[str]:
    """Compares them as a compiler's files, or else as text, or else as bytes. They must differ."""
    for compiler in compilers:
        if lines := compiler.compare_files(a, b):
            return list(returned(lines, list[str], compiler, "compare_files"))
    x, y = changes.contents(a), changes.contents(b)
    if max(len(x), len(y)) <= LONGEST_TEXT and b"\0" not in bytes(x) + bytes(y):
        with suppress(UnicodeDecodeError):
            if lines := of_texts(str(x, "utf-8"), str(y, "utf-8")):
                return lines
    start = max(0, changes.first_difference(x, y) - 24)  # A path or a date may show near the difference.
    return [
        changes.of_bytes(x, y),
        f"-{bytes(x[start : start + 56])!r}",
        f"+{bytes(y[start : start + 56])!r}",
    ]


def titled(name: str, lines: list[str]) -> list[str]:
    return [f"{name}:", *(f"  {line}" for line in lines)] if name else lines


def _kind(blob: Blob) -> str:
    if blob.kind == "link" and blob.inline:
        return f"a link to {blob.inline.decode(errors='replace')}"
    return "a plain file" if blob.kind == "bytes" else blob.kind


def _of_encoded(compilers: Sequence[Compiler], stage: Stage, name: str, a: bytes, b: bytes) -> list[str]:
    lines = [line for compiler in compilers for line in compiler.compare_values(stage, name, a, b)]
    # A compiler's account may leave much out.
    lines = lines or _cut(_of_values(codec.decode(a, Any), codec.decode(b, Any), ""))
    return lines or [changes.of_bytes(memoryview(a), memoryview(b))]


def _of_values(a: Any, b: Any, where: str) -> Iterator[str]:
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        for key in {**a, **b}:
            yield from _of_values(a.get(key, _ABSENT), b.get(key, _ABSENT), f"{where}.{key}".lstrip("."))
    elif isinstance(a, list) and isinstance(b, list):
        if len(a) != len(b):
            yield f"{where or 'the list'}: {len(a)} -> {len(b)} entries"
        elif a and not (isinstance(a[0], Mapping | list) or _is_array(a[0])) and _is_reordered(a, b):
            yield f"{where or 'the list'}: the same {len(a)} entries in another order"
        for index, (x, y) in enumerate(zip(a, b, strict=False)):
            label = (x.get("site") or x.get("name")) if isinstance(x, Mapping) else None
            yield from _of_values(x, y, f"{where}[{label or index}]")
    elif _is_array(a) and _is_array(b) and (a.shape, a.dtype) == (b.shape, b.dtype):
        if (unequal := a.view(f"V{a.itemsize}") != b.view(f"V{b.itemsize}")).any():
            import numpy as np

            at = np.unravel_index(unequal.argmax(), a.shape)
            count = f"{np.count_nonzero(unequal):,} of {a.size:,} elements differ"
            yield f"{where or 'the array'}: {count}, first at {list(map(int, at))} ({a[at]} -> {b[at]})"
    elif _is_array(a) or _is_array(b) or repr(a) != repr(b):
        yield f"{where or 'the value'}: {_brief(a)} -> {_brief(b)}"


def _is_array(value: Any) -> bool:
    return isinstance(value, numpy_class("ndarray"))


def _is_reordered(a: list[Any], b: list[Any]) -> bool:
    x, y = list(map(repr, a)), list(map(repr, b))
    return x != y and sorted(x) == sorted(y)


def _brief(value: Any) -> str:
    if _is_array(value):
        return f"{value.dtype} {list(value.shape)}"
    short = reprlib.Repr()
    short.maxstring = WIDTH // 2
    return "absent" if value is _ABSENT else short.repr(value)


def of_texts(a: str, b: str) -> list[str]:
    """Only the lines near the first change are matched, as difflib can take minutes over all of them."""
    x, y = a.splitlines(), b.splitlines()
    first = _shared(x, y)
    x, y = x[first : first + 20 * MOST], y[first : first + 20 * MOST]
    skip = max(0, _shared(x[0], y[0]) - WIDTH // 2) if x and y else 0
    if skip:
        x[0], y[0] = f"...{x[0][skip:]}", f"...{y[0][skip:]}"
    edits = [line for line in islice(difflib.unified_diff(x, y, n=0), 2, None) if not line.startswith("@@")]
    sides = (_cut((line for line in edits if line[0] == sign), MOST // 2) for sign in "-+")
    return [f"from line {first + 1}:", *next(sides), *next(sides)] if edits else []


def _shared(a: Sequence[str], b: Sequence[str]) -> int:
    """The length of their common start."""
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _cut(lines: Iterable[str], most: int = MOST) -> list[str]:
    shown = [line if len(line) <= WIDTH else f"{line[:WIDTH]}..." for line in islice(lines, most + 1)]
    return [*shown[:most], "..."] if len(shown) > most else shown
