"""What stays the same throughout a search, and the estimates of a recipe that follow from it."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from attrs import field, frozen
from blake3 import blake3

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.plan.planner import Planned, plan
from ipubuild.ipu.compiler.plan.recipe import Machine, Recipe
from ipubuild.ipu.compiler.search.estimate import Estimator
from ipubuild.ipu.compiler.search.room import may_fit


@frozen
class Problem:
    """`code_elements` is the size of the incumbent's code, which other plans seldom change."""

    graph: Graph
    machine: Machine
    scales: Mapping[str, int]
    geometry: GeometryCache
    code_elements: int = 1
    room: int | None = None
    _fitting: dict[str, bool] = field(factory=dict, init=False)

    @cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self.geometry)

    def planned(self, recipe: Recipe) -> Planned:
        return plan(self.graph, self.machine, self.scales, recipe, drop_stale=True)

    def excess(self, planned: Planned) -> int:
        """The bytes beyond `room`, summed over the steps."""
        return 0 if self.room is None else int(np.maximum(0, memory(planned.mid) - self.room).sum())

    def cost(self, planned: Planned) -> int:
        """Cycles. Any byte of excess counts for more."""
        return (self.excess(planned) << 32) + self._estimator.cycles(planned.mid)

    def tried(self, recipe: Recipe) -> tuple[Planned, int] | None:
        try:
            planned = self.planned(recipe)
        except BuildError:
            return None
        return planned, self.cost(planned)

    def fits(self, planned: Planned) -> bool:
        if (program := identity(planned)) not in self._fitting:
            self._fitting[program] = may_fit(planned.mid, self.geometry, self.code_elements)
        return self._fitting[program]


def identity(planned: Planned) -> str:
    """It is the same for recipes that build one program."""
    return blake3(repr(planned.mid).encode()).hexdigest()
