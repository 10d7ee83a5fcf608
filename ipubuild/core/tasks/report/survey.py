"""How far a target's build gets. Verdicts are looked up and never run, as a device test may be among them."""

from contextlib import suppress
from dataclasses import dataclass

from ipubuild.core.declare.stage import Node, Stage, verdicts_among
from ipubuild.core.declare.target import Target
from ipubuild.core.declare.walk import Visit
from ipubuild.core.engine.policy import PULL
from ipubuild.core.errors import BuildError
from ipubuild.core.events import Done, StageFailed
from ipubuild.core.tasks.checks.products import Products, has_products, without_verdicts
from ipubuild.core.tasks.context import Context


@dataclass(frozen=True)
class Survey:
    """A node of `graph` that is in neither `results` nor `failures` has not run."""

    target: Target
    graph: dict[Node, Visit]
    results: dict[Stage, Done]
    failures: dict[Node, StageFailed]
    products: Products | None  # If it delivers any, and all of them are built.

    @property
    def verdicts(self) -> list[Stage]:
        return verdicts_among(self.graph)

    def short(self, name: str) -> str:
        return name.removeprefix(f"{self.target.name}/")


def take(context: Context) -> Survey:
    """It runs no stage."""
    engine, target = context.engine, context.target
    own = target.nodes()
    wanted = [target.outputs, verdicts_among(own)]
    missing = set(engine.settle(wanted, PULL))
    graph = {visit.node: visit for visit in engine.graph(wanted)}
    failures = {node: error for node, error in engine.failures().items() if node in graph or node in own}
    products = None
    needed = {visit.node for visit in engine.graph(without_verdicts(target.outputs))}
    if has_products(target) and missing.isdisjoint(needed):
        with suppress(BuildError):  # It may deliver a file of the project that is not there.
            products = Products(context, target)
    return Survey(target, graph, engine.results(), failures, products)
