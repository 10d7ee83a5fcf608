"""Splits off the last columns of a product if only attention reads them, as its values.

They are then computed as the weights times the tokens, which spares attention their transpose.
"""

from collections.abc import Iterator
from functools import cached_property

from attrs import evolve, frozen

from ipubuild.ipu.chip import cycles
from ipubuild.ipu.chip.chip import ceil_div, round_up
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.plan.choices import Choices
from ipubuild.ipu.compiler.plan.grids import Problem
from ipubuild.ipu.compiler.plan.setting import Setting

_SHARES = (58, 61, 64, 67, 70)  # The tiles to try for the other columns, in 64ths of their share of the work.


@frozen
class _Projection:
    """`values` is the columns from `start` on of `product`, or of `add`, which adds a vector to that."""

    product: ir.Apply
    add: ir.Apply | None
    values: str
    start: int

    def replacements(self, plain_tiles: int) -> dict[str, list[ir.Columns]]:
        product, last, (*rows, width) = self.product, self.add or self.product, self.product.shape
        values = ir.Columns(
            self.values,
            (*rows, width - self.start),
            (*product.operands, *(self.add.operands[1:] if self.add else ())),
            product.op,
            product.attributes,
            product=product.name,
            adder=last.name,
            start=self.start,
            is_transposed=True,
            plain_tiles=plain_tiles,
        )
        others = evolve(values, name=last.name, shape=(*rows, self.start), start=0, is_transposed=False)
        return {product.name: [], self.values: [], last.name: [values, others] if self.start else [values]}


@frozen
class _Costs:
    """Each is the bytes beyond the budget, and then the cycles."""

    whole: Problem
    plain: Problem
    turned: Problem
    tiles: int
    budget: int

    @cached_property
    def plain_tiles(self) -> int:
        shares = (self.tiles * self.plain.columns * each // (64 * self.whole.columns) for each in _SHARES)
        counts = {min(self.tiles - 1, max(1, share)) for share in shares}
        return min(sorted(counts), key=self._side_by_side) if self.plain.columns else 0

    def splitting_pays(self) -> bool:
        blocks = ceil_div(self.turned.rows * self.turned.columns, 16 * 16 * self.tiles)
        unsplit = self._best(self.whole, self.tiles)[1] + cycles.transpose(16, 16 * blocks)
        return bool(self._side_by_side(self.plain_tiles) < (0, unsplit))

    def _side_by_side(self, plain_tiles: int) -> tuple[int, int]:
        turned = self._best(self.turned, self.tiles - plain_tiles)
        return max(turned, self._best(self.plain, plain_tiles)) if plain_tiles else turned

    def _best(self, problem: Problem, tiles: int) -> tuple[int, int]:
        price = problem.price(problem.ranked(tiles, self.budget)[0])
        return max(0, price.held - self.budget), price.cycles


def split(graph: ir.Graph, choices: Choices, setting: Setting) -> ir.Graph:
    """By default a product is split if that costs less than the whole product and a transpose."""
    shapes = graph.shapes()
    changes: dict[str, list[ir.Columns]] = {}
    for each in _projections(graph):
        name, start, (batch, tokens, columns) = each.product.name, each.start, each.product.shape
        if (tiles := choices.domain(name).size(setting.machine.tiles)) < 2:
            continue
        format = setting.format(choices, name, name, not each.product.attributes["fp16"])
        whole = Problem(1, batch * tokens, columns, shapes[each.product.operands[0]][-1], format.precision)
        turned = evolve(whole, rows=columns - start, columns=batch * round_up(tokens, 16))
        costs = _Costs(whole, evolve(whole, columns=start), turned, tiles, setting.budget)
        if _is_chosen(choices, name, costs.splitting_pays()):
            changes |= each.replacements(costs.plain_tiles)
    return graph.replaced(changes)


def _is_chosen(choices: Choices, name: str, default: bool) -> bool:
    """A recipe gets the form whose work it names."""
    if default:
        is_named = choices.names_plan(name, "grid", "paired", "passes", "fused")
        is_named |= any(choices.names_site(name, role) for role in ("right", "product", "partials", "sum"))
    else:
        sides = "plain", "transposed"
        is_named = any(
            choices.names_plan(f"{name}/{side}") or choices.names_site(name, side) for side in sides
        )
    return choices.rewrite(("plans", name, "transposed"), name, default, is_named, (True, False))


def _projections(graph: ir.Graph) -> Iterator[_Projection]:
    readers, shapes = graph.readers(), graph.shapes()
    weights = {
        node.name for node in graph.operations() if isinstance(node, ir.Parameter | ir.Constant | ir.Folded)
    }

    def only_reader(name: str, op: str, position: int) -> ir.Apply | None:
        reader, *others = readers.get(name) or [None]
        if reader and not others and reader.op == op and reader.operands[position] == name:
            return reader
        return None

    def is_bias(name: str, width: int) -> bool:
        return name in weights and shapes[name] in [(width,), (1, width), (1, 1, width)]

    def projection(product: ir.Apply) -> _Projection | None:
        add, width = only_reader(product.name, "add", 0), product.shape[-1]
        if add and not is_bias(add.operands[1], width):
            return None
        last = (add or product).name
        if only_reader(last, "attention", 2):
            return _Projection(product, add, last, 0)
        *others, values = sorted(readers.get(last) or [None], key=lambda each: _columns(each).start)
        start = _columns(values).start
        if not values or not others or start % 16 or _columns(values) != range(start, width):
            return None
        is_apart = all(max(_columns(each), default=start) < start for each in others)
        if is_apart and only_reader(values.name, "attention", 2):
            return _Projection(product, add, values.name, start)
        return None

    for node in graph.applications():
        if node.op in ("gemm", "matmul") and len(node.shape) == 3:
            x, weight = node.operands
            if x not in weights and weight in weights and len(shapes[weight]) == 2:
                yield from filter(None, [projection(node)])


def _columns(node: ir.Apply | None) -> range:
    """Those that it takes, if it is a slice of the last of three axes."""
    if node is None or node.op != "slice" or node.attributes["axis"] not in (2, -1):
        return range(0)
    return range(*(node.attributes[key] for key in ("start", "stop", "step")))
