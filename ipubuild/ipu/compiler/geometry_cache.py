"""A bounded memo of copy geometry, shared by costing and lowering. It can change no result."""

from attrs import define, field
from blake3 import blake3

from ipubuild.core import codec
from ipubuild.ipu.compiler.geometry import Pairing, pair
from ipubuild.ipu.compiler.mid.ir import Windows
from ipubuild.ipu.compiler.mid.layout import Layout
from ipubuild.ipu.compiler.remembering import remembered

_Entries = list[tuple[str, Pairing]]


@define
class GeometryCache:
    """When it holds `capacity` bytes it still computes, and stops storing.

    Entries are in order of last use.
    """

    capacity: int = 128 << 20
    entries: dict[str, Pairing] = field(factory=dict)
    retained: int = 0
    hits: int = 0
    misses: int = 0

    def pair(self, source: Layout, destination: Layout, windows: Windows, element: int) -> Pairing:
        key = _key(source, destination, windows, element)
        if key in self.entries:
            self.hits += 1
            self.entries[key] = self.entries.pop(key)
            return self.entries[key]
        self.misses += 1
        pairing = pair(source, destination, windows, element)
        self._keep(key, pairing)
        return pairing

    def saved(self) -> bytes:
        """The most recently used entries, up to a quarter of the capacity, so that later runs have room."""
        recent = GeometryCache(self.capacity // 4)
        for key, pairing in reversed(self.entries.items()):
            recent._keep(key, pairing)
        return codec.encode(list(reversed(recent.entries.items())), _Entries)

    @classmethod
    def restored(cls, saved: bytes) -> "GeometryCache":
        cache = cls()
        for key, pairing in codec.decode(saved, _Entries) if saved else ():
            cache._keep(key, pairing)
        return cache

    def _keep(self, key: str, pairing: Pairing) -> None:
        if self.retained + pairing.size <= self.capacity:
            self.entries[key] = pairing
            self.retained += pairing.size

    def __str__(self) -> str:
        return f"geometry: {self.hits} hits, {self.misses} misses, {self.retained / 1e6:.1f} MB"


@remembered
def _key(source: Layout, destination: Layout, windows: Windows, element: int) -> str:
    views = [source.canonical(), destination.canonical()]
    return blake3(repr((views, element)).encode() + windows.data).hexdigest()
