"""Graph nodes. Each node makes the value that bears its name, and names the values that it reads."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from attrs import evolve, field, frozen

from ipubuild.ipu.package.steps import Ending, Step

Shape = tuple[int, ...]


@frozen
class Tensor:
    """A checkpoint tensor with the shape it must have, or the `rows` (start, stop) of its first axis.

    One that `is_mean` comes from calibration instead.
    """

    name: str
    shape: Shape
    rows: tuple[int, int] | None = None
    is_mean: bool = False


@frozen
class Node:
    name: str
    shape: Shape
    operands: tuple[str, ...]


@frozen
class Input(Node):
    """Supplied by the host for each run: as the user gives it, or from the step of this name.

    Integers that the user gives must be within the range of `type`, if there is one.
    """

    integer: bool = False
    type: str = ""


@frozen
class Parameter(Node):
    """Tensors flattened, joined and reshaped. It has one source, or in a Repeat one for each iteration."""

    sources: tuple[tuple[Tensor, ...], ...]


@frozen
class Constant(Node):
    """`data` has its elements as little-endian float64."""

    data: bytes
    integer: bool = False


@frozen
class Apply(Node):
    """`op` names a file in compiler/ops/."""

    op: str
    attributes: dict[str, Any] = field(factory=dict, hash=False)


@frozen
class Folded(Apply):
    """An operator on weights alone, which is computed as they are packed. Only the planner makes one."""


@frozen(kw_only=True)
class Columns(Apply):
    """The columns from `start` on of a product, plus those of a vector if that is its third operand.

    Only the planner makes one. It stands for the operator `product`, and for `adder`, which added the vector.
    If it `is_transposed`, it is computed as the weights times the tokens, and leaves `plain_tiles` tiles to
    the columns before it.
    """

    product: str
    adder: str
    start: int
    is_transposed: bool
    plain_tiles: int


Operation = Input | Parameter | Constant | Apply


@frozen
class Carried:
    """A loop variable.

    It starts as `initial`, becomes `yielded` after each iteration, and outlives the loop.
    """

    name: str
    shape: Shape
    initial: str
    yielded: str


@frozen
class Stream:
    """A value of a Repeat that the host writes or reads in each iteration, as the next of `arrays`.

    The host skips an output's iteration whose array has no name.
    """

    name: str
    shape: Shape
    arrays: tuple[str, ...]


@frozen
class Repeat:
    """Runs `body` `count` times.

    It reads carried values, outer ones (`invariant`), iterated parameters and `inputs`.
    """

    name: str
    count: int
    carried: tuple[Carried, ...]
    invariant: tuple[str, ...]
    iterated: tuple[Parameter, ...]
    body: tuple[Operation, ...]
    inputs: tuple[Stream, ...] = ()
    outputs: tuple[Stream, ...] = ()


@frozen
class Graph:
    """`renamed` has more outputs: the value that each of those names stands for.

    `host` has the steps by which the host works out some inputs from others, and `ending` those by which it
    works out outputs from the results. `modules` has the path of each operator and Repeat that an exporter
    placed in a module. `unrolled` says what kept layers that are alike out of a Repeat.
    """

    nodes: tuple[Operation | Repeat, ...]
    outputs: tuple[str, ...]
    renamed: tuple[tuple[str, str], ...] = ()
    host: tuple[Step, ...] = ()
    modules: dict[str, tuple[str, ...]] = field(factory=dict, hash=False)
    ending: Ending = field(factory=Ending)
    unrolled: str = ""

    def given(self) -> list[Input]:
        """The inputs that the user gives."""
        made = {step.name for step in self.host}
        return [node for node in self.nodes if isinstance(node, Input) and node.name not in made]

    def results(self) -> dict[str, str]:
        """The values that the host reads, by the names that it knows them by."""
        streams = [each for loop in self.loops() for each in loop.outputs]
        return self.final() | {array: each.name for each in streams for array in each.arrays if array}

    def final(self) -> dict[str, str]:
        """The results that the host reads at the end of a run."""
        return {name: name for name in self.outputs} | dict(self.renamed)

    def counts(self) -> dict[str, int]:
        """How many times each operation in a Repeat's body runs."""
        return {node.name: loop.count for loop in self.loops() for node in loop.body}

    def streamed(self) -> dict[str, tuple[str, ...]]:
        """For each input of a Repeat, the graph's inputs that it stands for."""
        return {each.name: each.arrays for loop in self.loops() for each in loop.inputs}

    def tensors(self) -> list[Tensor]:
        parameters = [node for node in self.operations() if isinstance(node, Parameter)]
        return [tensor for node in parameters for source in node.sources for tensor in source]

    def loops(self) -> list[Repeat]:
        return [node for node in self.nodes if isinstance(node, Repeat)]

    def applications(self) -> list[Apply]:
        return [node for node in self.operations() if isinstance(node, Apply)]

    def shapes(self) -> dict[str, Shape]:
        """Those of all its values."""
        variables = {each.name: each.shape for loop in self.loops() for each in loop.carried}
        variables |= {each.name: each.shape for loop in self.loops() for each in loop.inputs}
        return variables | {node.name: node.shape for node in self.operations()}

    def readers(self) -> dict[str, list[Apply | None]]:
        """For each value, an entry for each time that it is read. None is a Repeat, or the host."""
        leaving = [*self.results().values(), *chain.from_iterable(self.streamed().values())]
        for loop in self.loops():
            leaving += loop.invariant
            leaving += [name for each in loop.carried for name in (each.initial, each.yielded)]
        readers: dict[str, list[Apply | None]] = {name: [None] for name in leaving}
        for node in self.applications():
            for name in node.operands:
                readers.setdefault(name, []).append(node)
        return readers

    def only_readers(self) -> dict[str, Apply]:
        """For each value that just one operator reads, in the same region, that operator."""
        return {
            name: first
            for name, (first, *others) in self.readers().items()
            if first and all(each is first for each in others)
        }

    def replaced(self, changes: Mapping[str, Sequence[Operation]]) -> "Graph":
        """The graph with these operations in place of each one that is named."""

        def changed(nodes: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(new for node in nodes for new in changes.get(node.name, [node]))

        nodes = [
            evolve(node, body=changed(node.body)) if isinstance(node, Repeat) else node for node in self.nodes
        ]
        return evolve(self, nodes=changed(nodes))

    def operations(self) -> Iterator[Operation]:
        """Every operation once, in order, with Repeat bodies not unrolled."""
        for node in self.nodes:
            if isinstance(node, Repeat):
                yield from node.iterated
                yield from node.body
            else:
                yield node
