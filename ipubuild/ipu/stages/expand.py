"""Expands a mid program, with the geometry that earlier runs worked out."""

from collections.abc import Iterator
from contextlib import contextmanager

from ipubuild.core.declare.results import Memo, note
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low import expand as lowering
from ipubuild.ipu.compiler.mid.ir import Mid


def expand(mid: Mid, memo: Memo) -> lowering.Expanded:
    with kept_geometry(memo) as geometry:
        expanded = lowering.expand(mid, geometry)
    note(str(geometry))
    return expanded


@contextmanager
def kept_geometry(memo: Memo) -> Iterator[GeometryCache]:
    geometry = GeometryCache.restored(memo.data)
    yield geometry
    if geometry.misses:
        memo.data = geometry.saved()
