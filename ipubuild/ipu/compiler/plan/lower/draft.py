"""A mid program while it is being written, and the part of it that one operator writes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from attrs import define, evolve, field, frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import cycles
from ipubuild.ipu.chip.calls import Kernel
from ipubuild.ipu.chip.chip import ceil_div
from ipubuild.ipu.chip.exchange import SMALLEST_PRICE
from ipubuild.ipu.chip.formats import PANEL_BYTES, Precision, panel_width
from ipubuild.ipu.compiler.capacity import TENSOR_BYTES, Cause, NoRoom, Shortage
from ipubuild.ipu.compiler.graph.ir import Apply
from ipubuild.ipu.compiler.mid.ir import Compute, Copy, Step, Value, Windows
from ipubuild.ipu.compiler.mid.layout import Layout, OwnerMap, cut, widest
from ipubuild.ipu.compiler.plan.choices import Choices, RecipeError, T
from ipubuild.ipu.compiler.plan.grids import Grid
from ipubuild.ipu.compiler.plan.lower.spreading import by_rows, spread
from ipubuild.ipu.compiler.plan.lower.statics import Static
from ipubuild.ipu.compiler.plan.lower.views import View, view_of
from ipubuild.ipu.compiler.plan.prices import PAIRABLE_ROWS, Shard, shards_on
from ipubuild.ipu.compiler.plan.recipe import Path
from ipubuild.ipu.compiler.plan.setting import Format, Setting
from ipubuild.ipu.compiler.remembering import remembered
from ipubuild.ipu.package import host

_DIRECT_FRAGMENTS = 1024  # Past this many parts of panels on a tile, an Automatic copy is staged.
_SHORT_ROWS = 32 * 1024  # Bytes on a tile. No budget cuts rows that take less.


@define
class Draft:
    """`demands` has the bytes that each operator takes of a tile.

    `sum_tiles` limits the tiles of some sums. `loop` is the Repeat that is being written, of `iterations`.

    Values have only their own rotation and embedding here. `homes` says which of them hold weights, and
    `tables` names the blobs of the weights that the host holds.
    """

    setting: Setting
    choices: Choices
    inputs: dict[str, host.Input]
    sum_tiles: Mapping[str, int]
    loop: str = ""
    iterations: int = 1
    demands: list[int] = field(factory=list)
    parameters: dict[str, Static] = field(factory=dict)
    values: dict[str, Value] = field(factory=dict)
    homes: dict[str, Static] = field(factory=dict)
    tables: dict[tuple[Static, Precision], str] = field(factory=dict)
    lookups: list[host.Lookup] = field(factory=list)
    state: dict[str, str] = field(factory=dict)
    steps: list[Step] = field(factory=list)

    @property
    def tiles(self) -> int:
        return self.setting.machine.tiles

    @property
    def budget(self) -> int:
        return self.setting.budget

    @property
    def grain(self) -> int:
        """Columns are cut at multiples of this, so that a matrix can be cast to FP8 where it lies."""
        return panel_width(self.setting.machine.precision)

    @property
    def row_budget(self) -> int:
        """Rows are cut to keep within this."""
        return max(self.budget, _SHORT_ROWS)

    def is_integer(self, name: str) -> bool:
        if name in self.inputs:
            return self.inputs[name].kind == "integer"
        return name in self.parameters and self.parameters[name].integer

    def home_of(self, name: str) -> OwnerMap:
        """That of an input or a weight. What an operator makes for itself rests in its domain."""
        weight = self.parameters.get(name)
        if name in self.inputs or (weight and not isinstance(weight.node, Apply)):
            return self.choices.owners(("owners", "inputs", name), name, OwnerMap())
        return self.choices.domain(name)

    def work(self, operation: str) -> "Work":
        return Work(self, operation, self.choices.domain(operation).size(self.tiles))

    @contextmanager
    def outside(self, steps: list[Step]) -> Iterator[None]:
        """Writes to `steps`, which come before the Repeat that is being written."""
        inside, self.steps, self.loop = (self.steps, self.loop), steps, ""
        yield
        self.steps, self.loop = inside

    def define(self, name: str, value: Value) -> str:
        if name in self.values:
            raise BuildError(f"{name}: this name is also that of a work site. Rename it.")
        value = evolve(value, layout=value.layout.canonical())
        if (needed := value.size * value.count) > TENSOR_BYTES:
            sizes = value.layout.shard_bytes(value.precision)
            tile = int(value.owners.tiles(len(sizes), self.tiles)[sizes.argmax()])
            cause: Cause = "weights" if value.role == "parameter" else "values"
            detail = f"That is one shard of {name}."
            raise NoRoom(Shortage(cause, value.operation, tile, needed, TENSOR_BYTES, detail))
        self.values[name] = value
        return name

    def home(
        self,
        name: str,
        blocks: Layout,
        precision: Precision = "fp16",
        scale: int = 0,
        is_paired: bool = False,
    ) -> str:
        """Where a parameter rests in one format: spread once, in the order that its first reader wants.

        If it `is_paired`, its pieces are long enough to be sent to pairs of tiles.
        """
        held = name if precision == "fp16" else f"{name}@{precision}{scale:+}"
        precision = "fp32" if self.parameters[name].in_fp32 else precision
        if held not in self.homes:
            self.homes[held] = parameter = self.parameters[name]
            tiles = self.home_of(parameter.origin).size(self.tiles)
            if blocks.counts["r"] * blocks.counts["c"] > tiles:
                blocks = Layout((0, blocks.rows[-1]), (0, blocks.columns[-1]))
            layout = spread(blocks, tiles, precision, least_rows=PAIRABLE_ROWS if is_paired else 1)
            value = Value(
                parameter.origin, layout, OwnerMap(), precision, scale, "parameter", parameter.count
            )
            self.define(held, value)
        return held

    def precision_of(self, view: View) -> Precision:
        if (name := view.sources[0]) in self.parameters:
            return "fp32" if self.parameters[name].in_fp32 else "fp16"
        return self.values[name].precision

    def is_plain_weight(self, view: View) -> bool:
        """Whether it reads only weights, which are then still free to be read in FP32."""
        return all(name in self.parameters and not self.parameters[name].in_fp32 for name in view.sources)

    def in_fp32(self, view: View) -> View:
        """A view of plain weights, as one of their copies in FP32."""
        for name in view.sources:
            self.parameters.setdefault(f"{name}@fp32", evolve(self.parameters[name], in_fp32=True))
        return evolve(view, sources=tuple(f"{name}@fp32" for name in view.sources))

    def is_parameter(self, view: View) -> bool:
        if view.whole not in self.parameters:
            return False
        shape = self.parameters[view.whole].node.shape
        return shape[-1] == view.shape[-1] and math.prod(shape) == math.prod(view.shape)

    def layout_of(self, view: View) -> Layout | None:
        """That of the value that `view` is the whole of, if that exists and is no weight."""
        value = self.values.get(view.whole or "")
        return value.layout if value and value.role != "parameter" else None

    def view(self, name: str) -> View:
        return view_of(name, self.values[name].layout.shape)


@frozen
class Work:
    """Writes steps whose sites share an operation, the start of a role, and coordinates.

    They take `tiles` tiles of the operator's domain, from its tile `first` on.
    """

    draft: Draft
    operation: str
    tiles: int
    role: tuple[str, ...] = ()
    coordinates: tuple[int, ...] = ()
    first: int = 0

    def __truediv__(self, role: str) -> "Work":
        return evolve(self, role=(*self.role, role))

    def at(self, coordinate: int) -> "Work":
        return evolve(self, coordinates=(*self.coordinates, coordinate))

    @property
    def site(self) -> str:
        coordinates = f"[{','.join(map(str, self.coordinates))}]" if self.coordinates else ""
        return f"{self.operation}:{'/'.join(self.role)}{coordinates}"

    @property
    def name(self) -> str:
        """In a recipe's plans: the operator's, or that of a part of it."""
        return "/".join([self.operation, *self.role, *map(str, self.coordinates)])

    def pick(self, path: Path, default: T, options: Sequence[T] = (), leaner: Sequence[T] = ()) -> T:
        return self.draft.choices.pick(path, self.operation, default, options, leaner)

    def choose_grid(
        self, name: str, ranked: list[Grid], units: Grid, groups: int, preferred: Grid = ()
    ) -> Grid:
        """Chooses the grid of one of `groups`. `preferred` comes before `ranked`, if the recipe has none."""
        path, choices, tiles = ("plans", name, "grid"), self.draft.choices, self.tiles // groups
        grid: Grid = choices.asked.get(path, preferred or ranked[0])
        given = f"is {list(grid)}"
        if len(grid) == len(units) == 2 and math.prod(grid) <= self.tiles:
            # The planner chooses which axis is the rows, and the groups, so a recipe cannot know its limits.
            across = min(grid[1], units[1], tiles)
            grid = min(grid[0], units[0], tiles // max(1, across)), across
        if len(grid) != len(units) or not all(1 <= n <= most for n, most in zip(grid, units, strict=True)):
            raise RecipeError(path, f"{given}. It must have {len(units)} counts, from 1 up to {list(units)}.")
        if math.prod(grid) > tiles:
            raise RecipeError(path, f"{given}, which takes {math.prod(grid)} tiles of {tiles}.")
        return choices.decide(path, self.operation, grid, ranked[0], ranked)

    def choose_format(self, name: str, prefer_fp8: bool) -> Format:
        return self.draft.setting.format(self.draft.choices, self.operation, name, prefer_fp8)

    def rows_of(self, rows: int, columns: int, precision: Precision = "fp16") -> Layout:
        """Whole rows, unless they are so long that an operator could not hold a few shards of them."""
        layout, budget = by_rows(1, rows, columns, self.tiles), self.draft.row_budget
        if 4 * layout.most_bytes(precision) <= budget:
            return layout
        return evolve(layout, columns=cut(columns, self.tiles // layout.owners, self.draft.grain))

    def on_grid(self, grid: tuple[int, ...], rows: int, columns: int, groups: int = 1) -> Layout:
        """Neighbouring tiles have the same columns, and so can receive a vector as a pair."""
        return Layout(
            cut(rows, grid[0]), cut(columns, grid[1], self.draft.grain), groups, order="gcrx"
        ).canonical()

    def shards_of(self, grids: Sequence[Grid], rows: int, columns: int) -> Shard:
        """The largest that `on_grid` gives for each."""
        return shards_on(grids, rows, columns, self.draft.grain)

    def fetch(self, view: View, layout: Layout, owners: OwnerMap | None = None) -> str:
        """A value that holds `view` in `layout`: its source if that does, or else a copy."""
        fills = view.rows == layout.groups * layout.rows[-1] and view.shape[-1] == layout.columns[-1]
        if view.whole and fills and self.draft.layout_of(view) == layout.canonical():
            return view.whole
        return self.copy(view, layout, owners)

    def copy(self, view: View, layout: Layout, owners: OwnerMap | None = None) -> str:
        draft = self.draft
        windows = view.windows(layout.groups, layout.rows[-1])
        for name in [name for name in windows if name in draft.parameters]:
            *rows, columns = draft.parameters[name].node.shape
            matrix = (1, math.prod(rows), columns)
            fits = layout.shape == matrix and draft.is_parameter(view)
            draft.home(name, layout if fits else Layout((0, matrix[1]), (0, columns)))
        source = draft.values.get(min(windows, default=view.sources[0]))  # With no window, it is all zeros.
        precision, scale = (source.precision, source.scale) if source else (draft.precision_of(view), 0)
        result = Value(self.operation, layout, owners or OwnerMap(self.first), precision, scale)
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
        arguments: Mapping[str, float] | None = None,
        owners: OwnerMap | None = None,
    ) -> str:
        value = Value(self.operation, layout, owners or OwnerMap(self.first), precision, scale)
        results = [self.draft.define(self.site, value)]
        if kernel.kind == "softmax":
            statistics = evolve(value, layout=evolve(layout, columns=(0, 2)), precision="fp32", scale=0)
            results.append(self.draft.define((self / "statistics").site, statistics))
        given = {name: float(number) for name, number in (arguments or {}).items()}
        self.draft.steps.append(Compute(self.site, kernel, tuple(operands), tuple(results), given))
        return self.site

    def _staged(self, windows: Mapping[str, Windows], result: Value) -> bool:
        mode = self.pick(("copies", self.site), "Automatic")
        if mode != "Automatic":
            return mode == "Staged"
        return any(
            _staging_pays(self.draft.values[name].layout, each, result) for name, each in windows.items()
        )


@remembered
def _staging_pays(source: Layout, windows: Windows, result: Value) -> bool:
    """Parts of panels go a row at a time, which may crowd the tables or take longer than local copies."""
    _, source_column, _, column, rows, columns = windows.table
    layout, width = result.layout, panel_width(result.precision)
    if (is_shifted := (source_column - column) % width != 0).any():  # Every panel is then in two parts.
        parts = (2 * rows * ceil_div(columns, width))[is_shifted].sum()
        return bool(parts * layout.replicas > _DIRECT_FRAGMENTS * layout.owners)
    if not ((column | (column + columns) % layout.columns[-1]) % width).any():
        return False
    sent, received = widest(source.rows), widest(layout.rows)
    picking = (ceil_div(received, sent) + 1) * cycles.copy(PANEL_BYTES // 2, min(sent, received), 0)
    return bool(picking < SMALLEST_PRICE * max(sent, received))
