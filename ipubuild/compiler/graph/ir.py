"""Graph nodes. Each node makes the value that bears its name, and names the values that it reads."""

from collections.abc import Iterator

from attrs import frozen

Shape = tuple[int, ...]


@frozen
class Tensor:
    """A checkpoint tensor with the shape it must have, or the `rows` (start, stop) of its first axis."""

    name: str
    shape: Shape
    rows: tuple[int, int] | None = None


@frozen
class Node:
    name: str
    shape: Shape
    operands: tuple[str, ...]


@frozen
class Input(Node):
    """Supplied by the host for each run."""


@frozen
class Parameter(Node):
    """Tensors flattened, joined and reshaped. It has one source, or in a Repeat one for each iteration."""

    sources: tuple[tuple[Tensor, ...], ...]


@frozen
class Gemm(Node):
    """`x[..., K]` times the transpose of `w[C, K]`. `fp16` keeps it out of FP8 in an FP8 build."""

    fp16: bool


@frozen
class Add(Node):
    """Adds the second operand, broadcast as numpy would, to the first."""


@frozen
class Gelu(Node):
    exact: bool


@frozen
class LayerNorm(Node):
    """Normalises the last axis. Operands: x, gain, bias."""

    epsilon: float


@frozen
class Attention(Node):
    """Scaled dot-product attention of `q[B, Tq, W]` over `k, v[B, Tk, W]`, with W split into heads."""

    heads: int


@frozen
class Reshape(Node):
    pass


@frozen
class Broadcast(Node):
    pass


@frozen
class Slice(Node):
    axis: int
    start: int


@frozen
class Transpose(Node):
    axes: tuple[int, ...]


@frozen
class Concat(Node):
    axis: int


View = Reshape | Broadcast | Slice | Transpose | Concat
Operation = Input | Parameter | Gemm | Add | Gelu | LayerNorm | Attention | View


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
class Repeat:
    """Runs `body` `count` times.

    It reads carried values, outer ones (`invariant`) and iterated parameters.
    """

    name: str
    count: int
    carried: tuple[Carried, ...]
    invariant: tuple[str, ...]
    iterated: tuple[Parameter, ...]
    body: tuple[Operation, ...]


@frozen
class Graph:
    nodes: tuple[Operation | Repeat, ...]
    outputs: tuple[str, ...]

    def operations(self) -> Iterator[Operation]:
        """Every operation once, in order, with Repeat bodies not unrolled."""
        for node in self.nodes:
            if isinstance(node, Repeat):
                yield from node.iterated
                yield from node.body
            else:
                yield node
