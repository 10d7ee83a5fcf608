"""Compiles a search's candidates on the workers of a Dask cluster."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib.metadata import version
from pathlib import Path

from attrs import evolve
from distributed import get_worker

from ipubuild.core.declare.inputs import Function
from ipubuild.core.declare.project import Project
from ipubuild.core.declare.stage import Stage
from ipubuild.core.engine.build import Engine
from ipubuild.core.errors import BuildError
from ipubuild.core.key.reasons import differences
from ipubuild.core.store.blob import digest_of
from ipubuild.core.tasks.cluster.scheduler import Scheduler
from ipubuild.core.tasks.context import Context, opened
from ipubuild.ipu.kernels import sources
from ipubuild.ipu.tasks.search.trials import Trial


class Cluster(AbstractContextManager["Cluster"]):
    def __init__(self, context: Context, address: str, baseline: Trial) -> None:
        engine, self._say = context.engine, context.say
        self._graph = engine.load(baseline.problem["graph"], Path).read_bytes()
        self._fingerprint = _fingerprint(engine, baseline)
        self._scheduler = Scheduler(address)

    def __exit__(self, *_: object) -> None:
        self._scheduler.close()

    def width(self) -> int:
        if not (threads := sum(worker["nthreads"] for worker in self._scheduler.workers().values())):
            self._say("Waiting for the cluster to have a worker.")
        return max(1, int(threads))

    def cycles(self, trials: Sequence[Trial]) -> list[int | None]:
        portable = [evolve(trial, problem={**trial.problem, "graph": None}) for trial in trials]
        futures = [
            self._scheduler.submit(_on_worker, trial, self._graph, self._fingerprint) for trial in portable
        ]
        return list(map(self._scheduler.result, futures))


def _on_worker(trial: Trial, graph: bytes, fingerprint: dict[str, str]) -> int | None:
    """The store and the remote are those of the folder and the environment in which the worker started."""
    with opened(Project(Path.cwd(), {}), jobs=1) as context:
        engine = context.engine
        if (own := _fingerprint(engine, trial)) != fingerprint:
            raise BuildError(
                f"Refused the worker at {get_worker().address}, whose compiler is not this one: "
                f"{differences(fingerprint, own)}. Restart it with this ipubuild, then resume the search."
            )
        problem = {**trial.problem, "graph": context.cache.store.blobs.put(graph, "value")}
        return evolve(trial, problem=problem).cycles(engine)


def _fingerprint(engine: Engine, trial: Trial) -> dict[str, str]:
    """All that a trial's keys hold beside its inputs."""
    stages: list[Stage] = list(trial.stages().values())
    functions = [*(str(stage.function) for stage in stages), "ipubuild.ipu.pipeline:program"]
    found = engine.resolve([Function(name) for name in functions]).manifest
    kernels = Path(sources.__file__).parent.glob("*.[ch]")
    found |= {
        f"code ipubuild/ipu/kernels/{file.name}": f"#{digest_of(file.read_bytes())}" for file in kernels
    }
    return found | {f"library {name}": version(name) for stage in stages for name in stage.libraries}
