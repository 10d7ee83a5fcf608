"""Embedding lookups. An exchange is fixed ahead and cannot gather by value, so the host makes them."""

import math

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.chip.formats import Precision
from ipubuild.ipu.compiler.mid.ir import Value
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.plan.lower.arrays import Operand, Stored
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.views import View, view_of
from ipubuild.ipu.package.host import Lookup


def lookup(work: Work, table: Operand, indices: Operand, precision: Precision) -> Operand:
    draft, (rows, columns), shape = work.draft, table.shape, (*indices.shape, table.shape[1])
    inputs, constants, places = _origins(work, indices.view())
    fixed = constants[places[places >= 0]]
    if len(outside := fixed[(fixed < 0) | (fixed >= rows)]):
        raise BuildError(
            f"{work.operation}: an index is {outside[0]}, and the table has the rows 0 to {rows - 1}."
        )
    if not inputs:
        return table.taken(0, fixed).reshaped(*shape)
    if table.static is None or table.static.count > 1:
        raise BuildError(
            f"{work.operation}: the host looks up an input's indices, so the table must depend only on "
            "parameters and constants, and be the same in every iteration of a Repeat."
        )
    blob = draft.tables.setdefault((table.static, precision), f"table{len(draft.tables)}")
    name, layout = (work / "lookup").site, work.rows_of(len(places), columns, precision)
    draft.define(name, Value(work.operation, layout, OwnerMap(), precision, role="input"))
    before = sum(math.prod(draft.inputs[each].shape) for each in inputs)
    numbers = constants.astype(np.int32), (places + before).astype(np.int32)
    draft.lookups.append(Lookup(name, blob, rows, columns, inputs, *numbers, precision))
    return Operand(Stored(view_of(name, shape), len(shape) - 1), table.reader)


def _origins(work: Work, view: View) -> tuple[tuple[str, ...], Ints, Ints]:
    """The inputs and the constants that a view reads, and the place of each of its elements among them.

    They lie end to end, and places count from the first constant.
    """
    draft = work.draft
    inputs = tuple(name for name in view.sources if name in draft.inputs)
    arrays = [
        np.zeros(draft.inputs[name].shape) if name in inputs else np.asarray(draft.parameters[name].known())
        for name in view.sources
    ]
    order = sorted(range(len(arrays)), key=lambda index: view.sources[index] not in inputs)
    ends = np.cumsum([0, *(arrays[index].size for index in order)])
    # Source -1 is a zero at the end.
    starts = np.append(ends[np.argsort(order)], ends[-1]) - ends[len(inputs)]
    widths = np.array([*(array.shape[-1] for array in arrays), 0])
    source, row, column = view.narrowed(1).table.reshape(-1, 3).T
    constants = np.concatenate([*(arrays[index].ravel() for index in order[len(inputs) :]), [0]])
    places = starts[source] + (row * widths[source] + column) * (source >= 0)
    return inputs, constants.astype(np.int64), places
