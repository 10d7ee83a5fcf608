"""The one walk over the graph of stages. Builds, gates, `explain`, the report and doit's tasks all use it."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ipubuild.core.declare.inputs import Built, Merged
from ipubuild.core.declare.stage import Family, Node, Output, Stage
from ipubuild.core.errors import BuildError

T = TypeVar("T")
Members = Mapping[str, Stage]
OutputsOf = Callable[[str], Any]  # What the target of that name delivers.


class Visit(NamedTuple):
    node: Node
    needs: list[Node]  # What it reads. For a family, that is the stage that lists its members.
    after: Sequence[str] = ()  # The doit tasks that must run before it is keyed.
    members: Members | None = None  # A family's, if they are known.


def walk(
    value: Any,
    outputs_of: OutputsOf | None = None,
    members_of: Callable[[Family], Members | None] = lambda _: None,
    skip: Container[Node] = (),
) -> Iterator[Visit]:
    """Visits all that an input needs, each after what it needs in turn, and a family after its members.

    Given `outputs_of`, it follows a `Built` into that target. It asks `members_of` only after the visit to
    the stage that lists them, so the caller can work the members out as it goes.
    """
    visits: dict[Node, Visit] = {}

    def edges(node: Node) -> Iterator[Node]:
        yield from (reads := needs(node, outputs_of))
        if isinstance(node, Stage):
            visits[node] = Visit(node, reads, node.after)
        else:
            visits[node] = Visit(node, reads, (), members := members_of(node))
            yield from (members or {}).values()

    return map(visits.pop, in_order(mentioned(value, outputs_of), edges, lambda node: node.name, skip))


def distinct(visits: Iterable[Visit]) -> list[Visit]:
    """Refuses namesakes. doit does so for the stages that it runs, but a gate makes stages without it."""
    named: dict[str, Visit] = {}
    for visit in visits:
        if named.setdefault(visit.node.name, visit) is not visit:
            raise BuildError(f"Two stages or tasks are named {visit.node.name}.")
    return list(named.values())


def in_order(
    roots: Iterable[T], edges: Callable[[T], Iterable[T]], name: Callable[[T], str], skip: Container[T] = ()
) -> Iterator[T]:
    """Gives each item after all that its edges lead to, and refuses a cycle. A chain may be of any length."""
    seen: set[T] = set()
    path: dict[T, None] = {}
    pending = [iter(roots)]
    while pending:
        item = next(pending[-1], None)
        if item is None:
            pending.pop()
            if path:
                yield path.popitem()[0]
        elif item in path:
            cycle = [*list(path)[list(path).index(item) :], item]
            raise BuildError(f"These stages need each other: {' -> '.join(map(name, cycle))}")
        elif item not in seen and item not in skip:
            seen.add(item)
            path[item] = None
            pending.append(iter(edges(item)))


def needs(node: Node, outputs_of: OutputsOf | None) -> list[Node]:
    try:
        return list(dict.fromkeys(mentioned(node.args if isinstance(node, Stage) else node.over, outputs_of)))
    except RecursionError:
        raise BuildError(f"{node.name} has an input that is circular, or nested too deeply.") from None


def mentioned(value: Any, outputs_of: OutputsOf | None = None) -> Iterator[Node]:
    """The stages and families in an input."""
    if isinstance(value, Node):
        yield value
    elif isinstance(value, Output):
        yield value.stage
    elif isinstance(value, Built) and outputs_of:
        yield from mentioned(outputs_of(value.target), outputs_of)
    elif isinstance(value, Merged):
        yield from mentioned(value.folders, outputs_of)
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(item, (str, int, float)):
                yield from mentioned(item, outputs_of)
