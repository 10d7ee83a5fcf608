"""Compiles a search's candidates on the workers of a Dask cluster."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

from attrs import evolve

from ipubuild.core.declare.inputs import Function
from ipubuild.core.declare.stage import Stage
from ipubuild.core.engine.build import Engine
from ipubuild.core.engine.remote_execution import Refusal, mismatch
from ipubuild.core.store.blob import digest_of
from ipubuild.core.tasks.cluster.client import Client
from ipubuild.core.tasks.cluster.worker import Request
from ipubuild.core.tasks.context import Context
from ipubuild.ipu.kernels import sources
from ipubuild.ipu.tasks.search.trials import Trial


class Cluster(Client):
    def __init__(self, context: Context, address: str, baseline: Trial) -> None:
        super().__init__(address, context.listener)
        self._graph = context.engine.load(baseline.problem["graph"], Path).read_bytes()
        self._fingerprint = _fingerprint(context.engine, baseline)
        self.connect()

    def width(self) -> int:
        return max(1, sum(int(worker["nthreads"]) for worker in self.connect().workers().values()))

    def cycles(self, trials: Sequence[Trial]) -> list[int | None]:
        threads = ThreadPoolExecutor(len(trials))
        try:
            return list(threads.map(self._cycles, trials))
        finally:
            threads.shutdown(wait=False)  # After a fault or Ctrl-C, closing the client ends their waits.

    def _cycles(self, trial: Trial) -> int | None:
        portable = evolve(trial, problem={**trial.problem, "graph": None})
        serve = partial(_serve, portable, self._graph, self._fingerprint)
        return self.ask(Request(trial.name, serve))[0]


def _serve(trial: Trial, graph: bytes, fingerprint: dict[str, str], context: Context) -> int | None:
    if (own := _fingerprint(context.engine, trial)) != fingerprint:
        raise Refusal(f"{mismatch('code and libraries', fingerprint, own)}. Restart it with this ipubuild")
    problem = {**trial.problem, "graph": context.cache.store.blobs.put(graph, "value")}
    return evolve(trial, problem=problem).cycles(context.engine)


def _fingerprint(engine: Engine, trial: Trial) -> dict[str, str]:
    """Lists what a trial's keys hold beside its inputs: code, kernels and the versions of libraries."""
    stages: list[Stage] = list(trial.stages().values())
    functions = [*(str(stage.function) for stage in stages), "ipubuild.ipu.pipeline:program"]
    found = engine.resolve([Function(name) for name in functions]).manifest
    for file in Path(sources.__file__).parent.glob("*.[ch]"):
        found[f"code ipubuild/ipu/kernels/{file.name}"] = f"#{digest_of(file.read_bytes())}"
    return found | {f"library {name}": version(name) for stage in stages for name in stage.libraries}
