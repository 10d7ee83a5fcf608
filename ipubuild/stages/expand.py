"""Expands a mid program, with the geometry that earlier runs worked out."""

from ipubuild.compiler.geometry_cache import GeometryCache
from ipubuild.compiler.low import expand as lowering
from ipubuild.compiler.mid.ir import Mid
from ipubuild.engine.declare.results import Memo, note


def expand(mid: Mid, memo: Memo) -> lowering.Expanded:
    geometry = GeometryCache.restored(memo.data)
    expanded = lowering.expand(mid, geometry)
    if geometry.misses:
        memo.data = geometry.saved()
    note(str(geometry))
    return expanded
