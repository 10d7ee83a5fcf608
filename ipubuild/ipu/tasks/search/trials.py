"""Compiles a search's candidates through the same stages as a build, short of weights and package."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from attrs import asdict, frozen

from ipubuild.core.declare.inputs import Unkeyed
from ipubuild.core.declare.stage import Stage
from ipubuild.core.engine.build import Engine
from ipubuild.core.engine.policy import TRIALS
from ipubuild.core.errors import Infeasible
from ipubuild.core.events import StageFailed
from ipubuild.core.tasks.context import Context
from ipubuild.ipu import pipeline
from ipubuild.ipu.compiler.search.shares import Share

T = TypeVar("T")


@frozen
class Trial:
    """`problem` has the inputs graph, machine and scales."""

    name: str
    problem: Mapping[str, Any]
    recipe: Mapping[str, Any]
    recipe_file: str = "a candidate"
    smaller: str = ""

    def planning(self) -> dict[str, Any]:
        for_errors = {"recipe_file": Unkeyed(self.recipe_file), "smaller": Unkeyed(self.smaller)}
        return {**self.problem, "recipe": self.recipe, **for_errors}

    def stages(self) -> dict[str, Stage]:
        stages = pipeline.program(self.name, self.planning(), "candidate")
        args = {name: stages["schedule"][name] for name in ("program", "unfit")}
        return stages | {"cycles": self._stage("cycles", "stages.cycles:cycles", args)}

    def cycles(self, engine: Engine) -> int | None:
        """None if it does not fit."""
        return _if_feasible(engine, self.stages()["cycles"], int)

    def proposals(self, with_mapping: bool, shares: Sequence[Share], **settings: Any) -> Stage:
        """The stage that opens a round with this as its incumbent. Several shares are first sifted apart."""
        sifting = {**self.problem, "recipe": self.recipe, "memo": pipeline.GEOMETRY, **settings}
        settings["sifted"] = [
            self._stage(f"sift{share.index}", "stages.search:sift", sifting | {"share": asdict(share)})
            for share in shares
            if share.count > 1
        ]
        stages = self.stages()
        placed = {"mid": stages["plan"]["mid"], "low": stages["expand"]["low"], "placement": stages["place"]}
        remap = self._stage("remap", "compiler.search.mappings:best_transposition", placed)
        settings["transposition"] = remap if with_mapping else {}
        return self._stage("propose", "stages.search:propose", self._to_edit(stages) | settings)

    def widenings(self) -> Stage:
        return self._stage("widen", "stages.search:widen", self._to_edit(self.stages()))

    def leaner(self, engine: Engine) -> dict[str, Any] | None:
        """For one that does not fit: the recipe that a build would fall back on, if there is any."""
        unfit = pipeline.program(f"{self.name}/unfit", self.planning(), "candidate")["schedule"]["unfit"]
        return _if_feasible(engine, pipeline.fitted(self.name, self.planning(), unfit), dict[str, Any])

    def _to_edit(self, stages: Mapping[str, Stage]) -> dict[str, Any]:
        own = {"recipe": self.recipe, "code_elements": stages["link"]["code_elements"]}
        return {**self.problem, **own, "memo": pipeline.GEOMETRY}

    def _stage(self, short: str, function: str, args: Mapping[str, Any]) -> Stage:
        return pipeline.stage(self.name, short, function, args, pool="candidate")


def _if_feasible(engine: Engine, stage: Stage, kind: type[T]) -> T | None:
    try:
        return engine.load(stage, kind)
    except StageFailed as error:
        if isinstance(error.__cause__, Infeasible):
            return None
        raise


@frozen
class ThisMachine:
    """Each stage runs in one of the engine's processes."""

    context: Context

    def width(self) -> int:
        return self.context.jobs

    def cycles(self, trials: Sequence[Trial]) -> list[int | None]:
        engine, stages = self.context.engine, [trial.stages()["cycles"] for trial in trials]
        engine.settle(stages, TRIALS)
        return [_if_feasible(engine, stage, int) for stage in stages]
