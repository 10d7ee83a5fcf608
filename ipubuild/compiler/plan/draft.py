"""A mid program while it is being written, and the part of it that one operator writes."""

import math
from collections.abc import Mapping, Sequence

from attrs import define, evolve, field, frozen

from ipubuild.compiler.capacity import TENSOR_BYTES, NoRoom
from ipubuild.compiler.graph import ir as graph
from ipubuild.compiler.mid.ir import Compute, Copy, Step, Value, Window
from ipubuild.compiler.mid.layout import Layout, OwnerMap
from ipubuild.compiler.plan.choices import Choices
from ipubuild.compiler.plan.recipe import Machine
from ipubuild.compiler.plan.spreading import spread
from ipubuild.compiler.plan.views import View, Windows, view_of
from ipubuild.errors import BuildError
from ipubuild.target.calls import Kernel
from ipubuild.target.chip import ceil_div
from ipubuild.target.formats import BYTES, PANEL_BYTES, Precision

_DIRECT_FRAGMENTS = 1024  # Past this many parts of panels on a tile, an Automatic copy is staged.


@define
class Draft:
    """`budget` is the bytes on a tile that one operator should keep within.

    Values have only their own rotation and embedding here. `homes` says which values hold parameters.
    """

    machine: Machine
    scales: Mapping[str, int]
    choices: Choices
    parameters: dict[str, graph.Parameter]
    budget: int
    values: dict[str, Value] = field(factory=dict)
    homes: dict[str, graph.Parameter] = field(factory=dict)
    steps: list[Step] = field(factory=list)

    def work(self, operation: str) -> "Work":
        domain = self.choices.owners(("owners", "operators", operation), operation, OwnerMap())
        return Work(self, operation, domain.size(self.machine.tiles))

    def define(self, name: str, value: Value) -> str:
        if name in self.values:
            raise BuildError(f"{name}: this name is also that of a work site. Rename it.")
        value = evolve(value, layout=value.layout.canonical())
        sizes = value.layout.shard_bytes(value.precision) * value.count
        if (needed := int(sizes.max())) > TENSOR_BYTES:
            tile = int(value.owners.tiles(len(sizes), self.machine.tiles)[sizes.argmax()])
            raise NoRoom(value.operation, tile, needed, TENSOR_BYTES, f"That is one shard of {name}.", {})
        self.values[name] = value
        return name

    def home(self, name: str, blocks: Layout, precision: Precision = "fp16", scale: int = 0) -> str:
        """Where a parameter rests in one format: spread once, in the order in which its first reader wants
        it.
        """
        held = name if precision == "fp16" else f"{name}@{precision}{scale:+}"
        if held not in self.homes:
            self.homes[held] = parameter = self.parameters[name]
            base = self.choices.owners(("owners", "inputs", name), name, OwnerMap())
            tiles = base.size(self.machine.tiles)
            if blocks.counts["r"] * blocks.counts["c"] > tiles:
                blocks = Layout((0, blocks.rows[-1]), (0, blocks.columns[-1]))
            layout, count = spread(blocks, tiles, precision), len(parameter.sources)
            self.define(held, Value(name, layout, OwnerMap(), precision, scale, "parameter", count))
        return held

    def is_parameter(self, view: View) -> bool:
        name = view.whole
        return (
            name in self.parameters
            and self.parameters[name].shape[-1] == view.shape[-1]
            and (math.prod(self.parameters[name].shape) == math.prod(view.shape))
        )

    def view(self, name: str) -> View:
        return view_of(name, self.values[name].layout.shape)


@frozen
class Work:
    """Writes steps whose sites share an operation, the start of a role, and coordinates."""

    draft: Draft
    operation: str
    tiles: int
    role: tuple[str, ...] = ()
    coordinates: tuple[int, ...] = ()

    def __truediv__(self, role: str) -> "Work":
        return evolve(self, role=(*self.role, role))

    def at(self, coordinate: int) -> "Work":
        return evolve(self, coordinates=(*self.coordinates, coordinate))

    @property
    def site(self) -> str:
        coordinates = f"[{','.join(map(str, self.coordinates))}]" if self.coordinates else ""
        return f"{self.operation}:{'/'.join(self.role)}{coordinates}"

    def fetch(self, view: View, layout: Layout, owners: OwnerMap | None = None) -> str:
        """A value that holds `view` in `layout`: its source if that does, or else a copy."""
        source = self.draft.values.get(name := view.whole or "")
        there = source is not None and source.role != "parameter" and source.layout == layout.canonical()
        if there and view.rows == layout.groups * layout.rows[-1] and view.shape[-1] == layout.columns[-1]:
            return name
        return self.copy(view, layout, owners)

    def copy(self, view: View, layout: Layout, owners: OwnerMap | None = None) -> str:
        draft = self.draft
        windows = view.windows(layout.groups, layout.rows[-1])
        for name in [name for name in windows if name in draft.parameters]:
            *rows, columns = draft.parameters[name].shape
            matrix = (1, math.prod(rows), columns)
            fits = layout.shape == matrix and draft.is_parameter(view)
            draft.home(name, layout if fits else Layout((0, matrix[1]), (0, columns)))
        source = draft.values[min(windows)]
        result = Value(self.operation, layout, owners or OwnerMap(), source.precision, source.scale)
        draft.define(self.site, result)
        draft.steps.append(Copy(self.site, windows, self._staged(windows, result)))
        return self.site

    def compute(
        self,
        kernel: Kernel,
        operands: Sequence[str],
        layout: Layout,
        precision: Precision = "fp16",
        scale: int = 0,
        constant: float = 0.0,
        owners: OwnerMap | None = None,
    ) -> str:
        value = Value(self.operation, layout, owners or OwnerMap(), precision, scale)
        results = [self.draft.define(self.site, value)]
        if kernel.kind == "softmax":
            statistics = evolve(value, layout=evolve(layout, columns=(0, 2)), precision="fp32", scale=0)
            results.append(self.draft.define((self / "statistics").site, statistics))
        self.draft.steps.append(Compute(self.site, kernel, tuple(operands), tuple(results), constant))
        return self.site

    def _staged(self, windows: Windows, result: Value) -> bool:
        narrow = sum(
            narrow_fragments(window, result.precision) for found in windows.values() for window in found
        )
        crowded = narrow * result.layout.replicas > _DIRECT_FRAGMENTS * result.layout.owners
        mode = self.draft.choices.pick(("copies", self.site), self.operation, "Automatic")
        return crowded if mode == "Automatic" else mode == "Staged"


def narrow_fragments(window: Window, precision: Precision) -> int:
    """A window that moves within its panels is sent in two parts for each row of each panel."""
    shifted = (window.source_column - window.column) * BYTES[precision] % PANEL_BYTES
    return 2 * window.rows * ceil_div(window.columns * BYTES[precision], PANEL_BYTES) if shifted else 0
