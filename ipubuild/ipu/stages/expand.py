"""Expands a mid program, with the geometry that earlier runs worked out."""

from ipubuild.core.declare.results import Memo, note
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low import expand as lowering
from ipubuild.ipu.compiler.mid.ir import Mid


def expand(mid: Mid, memo: Memo) -> lowering.Expanded:
    geometry = GeometryCache.restored(memo.data)
    expanded = lowering.expand(mid, geometry)
    if geometry.misses:
        memo.data = geometry.saved()
    note(str(geometry))
    return expanded
