"""Compiles a search's candidates through the same stages as a build, short of weights and package."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from attrs import frozen

from ipubuild import pipeline
from ipubuild.engine.build import Engine
from ipubuild.engine.declare.inputs import Unkeyed
from ipubuild.engine.declare.stage import Stage
from ipubuild.engine.events import StageFailed
from ipubuild.errors import Infeasible
from ipubuild.workflows.context import Context


@frozen
class Trial:
    """`problem` has the inputs graph, machine and scales."""

    name: str
    problem: Mapping[str, Any]
    recipe: Mapping[str, Any]
    recipe_file: str = "a candidate"

    def stages(self) -> dict[str, Stage]:
        planning = {**self.problem, "recipe": self.recipe, "recipe_file": Unkeyed(self.recipe_file)}
        stages = pipeline.program(self.name, planning, "candidate")
        args = {"program": stages["schedule"]}
        cycles = pipeline.stage(self.name, "cycles", "package.costs:modelled_cycles", args, pool="candidate")
        return stages | {"cycles": cycles}

    def cycles(self, engine: Engine) -> int | None:
        """None if it does not fit."""
        try:
            return engine.load(self.stages()["cycles"], int)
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
        threads = ThreadPoolExecutor(len(trials))
        try:
            return list(threads.map(lambda trial: trial.cycles(self.context.engine), trials))
        finally:
            threads.shutdown(wait=False)  # After Ctrl-C, the engine ends the stages that they wait for.
