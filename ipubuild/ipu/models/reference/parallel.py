"""Evaluates a graph on several inputs side by side."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from math import prod

from threadpoolctl import threadpool_limits

from ipubuild.core.host import cores, memory
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.models.reference import fp32

_MAX_THREADS = 4
_THREAD_BYTES = 2 << 30  # Of the machine's memory, for each evaluation.
_SHARE_FOR_WEIGHTS = 8  # Weights are kept for the next input if they take at most an eighth of the memory.


@contextmanager
def evaluating(
    graph: ir.Graph, read: fp32.Read, inputs: Sequence[Mapping[str, fp32.Array]]
) -> Iterator[Iterator[dict[str, fp32.Array]]]:
    """Gives the outputs in order. One input to a core is quickest, as only products can use several."""
    read = cached(graph, read)
    threads = max(1, min(_MAX_THREADS, cores(), len(inputs), memory() // _THREAD_BYTES))
    pool = ThreadPoolExecutor(threads)
    try:
        with threadpool_limits(cores() // threads, "blas"):
            yield pool.map(partial(fp32.evaluate, graph, read), inputs)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def cached(graph: ir.Graph, read: fp32.Read) -> fp32.Read:
    return cache(read) if _weight_bytes(graph) <= memory() // _SHARE_FOR_WEIGHTS else read


def _weight_bytes(graph: ir.Graph) -> int:
    """In FP32."""
    parameters = [node for node in graph.operations() if isinstance(node, ir.Parameter)]
    return sum(4 * prod(node.shape) * len(node.sources) for node in parameters)
