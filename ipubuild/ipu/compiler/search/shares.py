"""Divides the alternatives of a plan among several processes."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from attrs import frozen

from ipubuild.ipu.compiler.graph.ir import Graph

T = TypeVar("T")
Progress = Callable[[int, int], None]
_LEAST_OPERATORS = 12  # The alternatives of fewer take less time than starting a process for them.


@frozen
class Share:
    index: int = 0
    count: int = 1

    def of(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index :: self.count]


def shares(graph: Graph, cores: int) -> list[Share]:
    count = max(1, min(cores, len(graph.applications()) // _LEAST_OPERATORS))
    return [Share(index, count) for index in range(count)]


def counted(items: Sequence[T], progress: Progress) -> Iterator[T]:
    for done, item in enumerate(items, 1):
        yield item
        progress(done, len(items))
