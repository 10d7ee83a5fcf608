"""The one loop that settles stages. Builds, gates, searches, reports and `explain` differ only in policy."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ipubuild.core.declare.stage import Node
from ipubuild.core.engine.policy import BUILD, Policy
from ipubuild.core.engine.states import Unsettled
from ipubuild.core.engine.steps import Hold, Steps
from ipubuild.core.errors import BuildError
from ipubuild.core.events import StageFailed
from ipubuild.core.scheduler import Scheduler
from ipubuild.core.store.blobs import MissingBlob

T = TypeVar("T")
Left = dict[Node, Hold | None]  # The nodes that are not settled, and why. With None, it waits for another.


def settle(steps: Steps, value: Any, policy: Policy, left: Left | None = None) -> Left:
    """Settles all that an input needs, as far as the policy allows. A withdrawal starts it again.

    It raises the first failure, unless the policy keeps going. It does not try the nodes in `left` again.
    """
    left = {} if left is None else left
    while not _Pass(steps, policy, left).run(value):
        left.clear()
    for hold in () if policy.keep_going else left.values():
        if isinstance(hold, StageFailed):
            raise hold
    return left


def use(steps: Steps, value: Any, read: Callable[[], T]) -> T:
    """Builds an input and calls `read`. It repeats both if `read` lacks a result or a blob that has gone."""
    states, remakes, more = steps.states, Counter[Any](), list[Node]()
    while True:
        if left := settle(steps, [value, more], BUILD):
            raise BuildError(f"The lost outputs that {next(iter(left)).name} needs cannot be made again.")
        withdrawals, more = states.withdrawals(), []
        try:
            result = read()
            if withdrawals == states.withdrawals():
                return result
        except Unsettled as unsettled:
            more += unsettled.nodes
        except MissingBlob as missing:
            more += states.lose(missing.digests, remakes)


class _Pass:
    """It takes each node's step once its needs are settled, and again if the step finds more needs."""

    def __init__(self, steps: Steps, policy: Policy, left: Left) -> None:
        self._steps, self._states, self._policy, self._left = steps, steps.states, policy, left
        self._readers: defaultdict[Node, list[Node]] = defaultdict(list)
        self._awaited: dict[Node, int] = {}  # How many of its needs each node waits for.
        self._unasked: list[Node] = []  # Those that have become ready since the last prefetch.
        self._scheduler = Scheduler(steps.jobs, self._step, lambda node: self._readers[node], steps.seconds)

    def __contains__(self, node: object) -> bool:
        return node in self._states or node in self._left

    def run(self, value: Any) -> bool:
        """Returns False if a result was withdrawn meanwhile. Either way, it waits for the steps it began."""
        scheduler, policy, withdrawals = self._scheduler, self._policy, self._states.withdrawals()
        self._want(value)
        goes_on = True
        while scheduler.running or (goes_on and len(scheduler)):
            if policy.fetch != "nothing" and len(scheduler) > 1:
                self._steps.prefetch(self._unasked)
            ended: tuple[Node, Hold | None] | None
            if not policy.run or (len(scheduler) == 1 and not scheduler.running):  # No thread would help.
                ended = (node := scheduler.pop()), self._step(node)
            else:
                if goes_on:
                    scheduler.start()
                ended = scheduler.wait()
            goes_on &= withdrawals == self._states.withdrawals()
            if ended and goes_on:
                self._end(*ended)
                goes_on = policy.keep_going or not isinstance(ended[1], StageFailed)
        return withdrawals == self._states.withdrawals()

    def _step(self, node: Node) -> Hold | None:
        try:
            return self._steps.take(node, self._policy)
        except (Unsettled, StageFailed) as outcome:
            return outcome

    def _end(self, node: Node, outcome: Hold | None) -> None:
        if isinstance(outcome, Unsettled):
            self._want(outcome.nodes)
            self._wait(node, outcome.nodes)
        elif outcome is not None:
            self._left[node] = outcome
        else:
            del self._left[node]
            for reader in self._readers.pop(node, ()):
                self._awaited[reader] -= 1
                self._offer(reader)

    def _want(self, value: Any) -> None:
        for node, needs, _, members in self._states.graph(value, skip=self):
            self._left[node] = None
            self._wait(node, [*needs, *(members or {}).values()])

    def _wait(self, node: Node, needs: Iterable[Node]) -> None:
        awaited = [need for need in needs if need in self._left]
        for need in awaited:
            self._readers[need].append(node)
        self._awaited[node] = len(awaited)
        self._offer(node)

    def _offer(self, node: Node) -> None:
        if not self._awaited[node]:
            self._unasked.append(node)
            (self._scheduler.add if self._policy.run else self._scheduler.urgent.append)(node)
