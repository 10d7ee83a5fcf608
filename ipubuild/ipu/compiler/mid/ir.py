"""Mid programs.

Work is named by its site, `operation:role[coordinates]`, which does not depend on the order of emission.
A step's first result bears the name of its site.
"""

from collections import Counter
from collections.abc import Callable
from typing import Literal

import numpy as np
from attrs import evolve, field, frozen
from numpy.typing import ArrayLike

from ipubuild.ipu.chip.calls import Kernel
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.chip.formats import Precision
from ipubuild.ipu.compiler.graph.ir import Stream
from ipubuild.ipu.compiler.mid.layout import Layout, OwnerMap
from ipubuild.ipu.package.host import Host


@frozen
class Value:
    """A matrix on the device.

    With `alias`, it has no storage of its own and lies `shift` bytes into that value's.

    A parameter with a `count` above one is a sequence that its Repeat reads through an advancing pointer.
    So is such a `state`, which is a value that each run leaves for the next.
    """

    operation: str
    layout: Layout
    owners: OwnerMap
    precision: Precision = "fp16"
    scale: int = 0
    role: Literal["input", "parameter", "state", "transient"] = "transient"
    count: int = 1
    alias: str | None = None
    shift: int = 0

    @property
    def size(self) -> int:
        """The bytes of its largest shard."""
        return self.layout.most_bytes(self.precision)

    def on(self, owners: OwnerMap) -> "Value":
        return self if owners == self.owners else evolve(self, owners=owners)


@frozen
class Windows:
    """Blocks of a source, and where they land. A convolution has many thousands, so they are one table."""

    data: bytes

    @staticmethod
    def of(*blocks: ArrayLike) -> "Windows":
        """Each is a block, or a row for each of many. See `table` for their six numbers."""
        return Windows(np.vstack(blocks).astype("<i4").tobytes())

    @property
    def table(self) -> Ints:
        """Source row, source column, row, column, rows and columns, by window. Rows count through groups."""
        return np.frombuffer(self.data, "<i4").reshape(-1, 6).T.astype(np.int64, order="C")


@frozen
class Copy:
    """Builds the value `site` from windows of others. What no window covers is zero.

    Unless it `fills` those holes, its storage has the zeros already.

    `staged` receives parts of panels whole and picks them apart locally, for smaller tables and more cycles.
    """

    site: str
    windows: dict[str, Windows]
    staged: bool = False
    fills: bool = True

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(sorted(self.windows))

    @property
    def results(self) -> tuple[str, ...]:
        return (self.site,)


def identity(site: str, source: str, layout: Layout) -> Copy:
    groups, rows, columns = layout.shape
    return Copy(site, {source: Windows.of((0, 0, 0, 0, groups * rows, columns))})


@frozen
class Compute:
    """One kernel call on each owner. It has the `arguments` that do not follow from the shards."""

    site: str
    kernel: Kernel
    operands: tuple[str, ...]
    results: tuple[str, ...]
    arguments: dict[str, float] = field(factory=dict)


@frozen
class Probe:
    """The host reads `value` here, as the graph value `site` of `shape`, or as the next of `arrays`."""

    site: str
    value: str
    shape: tuple[int, ...]
    arrays: tuple[str, ...] = ()

    @property
    def operands(self) -> tuple[str, ...]:
        return (self.value,)

    @property
    def results(self) -> tuple[str, ...]:
        return ()


Step = Copy | Compute | Probe


@frozen
class Repeat:
    """`carried` maps each loop variable to its yield, which is an alias of it.

    The host writes `inputs` before each iteration. Straight code is a nameless loop that runs once.
    """

    body: tuple[Step, ...]
    name: str = ""
    count: int = 1
    carried: dict[str, str] = field(factory=dict)
    inputs: tuple[Stream, ...] = ()


@frozen
class Origin:
    """Where the loader finds a parameter: from `row` and `column` on, in a stored matrix of `height` rows.

    `arrays` has that matrix's blob and first byte, for each iteration. If it `repeats`, the matrix has one
    row, and that fills all the parameter's.
    """

    arrays: tuple[tuple[str, int], ...]
    height: int
    row: int = 0
    column: int = 0
    repeats: bool = False


@frozen
class Mid:
    """`inputs` has the shape of each value that the host writes. The outputs are the probes.

    `weights` has the origin of each parameter, and `state` the value that replaces each state.
    """

    tiles: int
    values: dict[str, Value]
    inputs: dict[str, tuple[int, ...]]
    weights: dict[str, Origin]
    regions: tuple[Repeat, ...]
    host: Host = field(factory=Host)
    state: dict[str, str] = field(factory=dict)

    @property
    def steps(self) -> list[Step]:
        return [step for region in self.regions for step in region.body]

    def rewritten(self, change: Callable[[Repeat], Repeat]) -> "Mid":
        return evolve(self, regions=tuple(map(change, self.regions)))

    def computed_on(self) -> set[str]:
        """The values that kernels read, and that must therefore be on their tiles."""
        return {name for step in self.steps if isinstance(step, Compute) for name in step.operands}

    def readers(self) -> Counter[str]:
        """How often each value is read. A Repeat reads its variables and its yields."""
        readers = Counter(name for step in self.steps for name in step.operands)
        for region in self.regions:
            readers.update([*region.carried, *region.carried.values()])
        return readers
