"""Recurrent layers. Every step is written alike, so that the steps roll into a Repeat as equal layers do.

A Repeat cannot index by its iteration. So the inputs of all steps wait in a queue that each step turns by
one, and the outputs join another.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ipubuild.ipu.compiler.graph.nodes import MAX_ITERATIONS
from ipubuild.ipu.compiler.ops._base import require
from ipubuild.ipu.models.onnx.arrays import (
    broadcast,
    cast,
    concat,
    gather,
    move_axis,
    reshape,
    select,
    sliced,
)
from ipubuild.ipu.models.onnx.terms import Term

State = list[Term]  # The hidden values come first.


class _Direction(NamedTuple):
    """What a cell has of one direction. `bias` belongs to the product with `weight`."""

    weight: Term
    bias: Term
    peepholes: Term | None
    activations: Sequence[str]
    clip: float | None

    def product(self, hidden: Term, gates: range) -> Term:
        """With the weights of these gates. FP8's errors would add up from step to step."""
        size = hidden.shape[1]
        part = sliced(self.weight, 0, range(gates.start * size, gates.stop * size))
        return hidden.apply("matmul", move_axis(part, 0, 1), fp16=True)

    def activated(self, index: int, x: Term, clips: bool = True) -> Term:
        if clips and self.clip is not None:
            x = x.apply("maximum", -self.clip).apply("minimum", self.clip)
        return x.apply(self.activations[index].lower())


Cell = Callable[[_Direction, Term, State], State]


def _parts(x: Term, count: int) -> list[Term]:
    size = x.shape[-1] // count
    return [sliced(x, -1, range(at * size, (at + 1) * size)) for at in range(count)]


def _rnn(*operands: Term | None, activations: Sequence[str] = (), **given: Any) -> list[Term]:
    def cell(own: _Direction, x: Term, state: State) -> State:
        return [own.activated(0, x + own.product(state[0], range(1)) + own.bias)]

    return _layer(cell, 1, activations or ["Tanh"] * 2, 1, *operands, **given)


def _gru(
    *operands: Term | None, activations: Sequence[str] = (), linear_before_reset: int = 0, **given: Any
) -> list[Term]:
    def cell(own: _Direction, x: Term, state: State) -> State:
        (hidden,), count = state, 2 + bool(linear_before_reset)
        gates, biases, sums = (
            _parts(x, 3),
            _parts(own.bias, 3),
            _parts(own.product(hidden, range(count)), count),
        )
        update, reset = (own.activated(0, gates[at] + sums[at] + biases[at]) for at in range(2))
        if linear_before_reset:
            recalled = reset * (sums[2] + biases[2])
        else:
            recalled = own.product(reset * hidden, range(2, 3)) + biases[2]
        return [(x.like(1) - update) * own.activated(1, gates[2] + recalled) + update * hidden]

    return _layer(cell, 1, activations or ["Sigmoid", "Tanh"] * 2, 2, *operands, **given)


def _lstm(
    *operands: Term | None, activations: Sequence[str] = (), input_forget: int = 0, **given: Any
) -> list[Term]:
    def cell(own: _Direction, x: Term, state: State) -> State:
        hidden, memory = state
        *sums, new = _parts(x + own.product(hidden, range(4)) + own.bias, 4)

        def gate(at: int, seen: Term) -> Term:
            return own.activated(
                0, sums[at] + seen * _parts(own.peepholes, 3)[at] if own.peepholes else sums[at]
            )

        kept = x.like(1) - gate(0, memory) if input_forget else gate(2, memory)
        memory = kept * memory + gate(0, memory) * own.activated(1, new)
        return [gate(1, memory) * own.activated(2, memory, clips=False), memory]

    return _layer(cell, 2, activations or ["Sigmoid", "Tanh", "Tanh"] * 2, 3, *operands, **given)


def _layer(
    cell: Cell,
    states: int,
    activations: Sequence[str],
    count: int,
    *operands: Term | None,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    hidden_size: int = 0,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Term]:
    """Its outputs at every step, and then its last state. A direction has `count` of the `activations`."""
    x, weight, recurrence, bias, lengths, *initial, peepholes = [*operands, *[None] * 8][: 6 + states]
    assert x and weight and recurrence
    require({*activations} <= {"Sigmoid", "Tanh", "Relu"}, "its activations must be Sigmoid, Tanh or Relu")
    if layout:
        x, initial = move_axis(x, 0, 1), [each and move_axis(each, 0, 1) for each in initial]
    (steps, batch, _), (directions, width, size) = x.shape, recurrence.shape
    require(steps <= MAX_ITERATIONS, f"it takes {steps:,} steps, and the limit is {MAX_ITERATIONS:,}")
    require(
        directions == 1 + (direction == "bidirectional"), f"it is {direction}, with weights for {directions}"
    )
    valid = lengths and _valid(reshape(lengths, (batch, 1)), steps)
    passes = []
    for at in range(directions):
        biases = _parts(_item(bias, at) if bias else x.like(np.zeros(2 * width)), 2)
        own = _Direction(
            _item(recurrence, at),
            biases[1],
            peepholes and _item(peepholes, at),
            activations[at * count :],
            clip,
        )
        state = [_item(each, at) if each else x.like(np.zeros((batch, size))) for each in initial]
        order = range(steps)[:: -1 if at or direction == "reverse" else 1]
        inputs = sliced(x.apply("matmul", move_axis(_item(weight, at), 0, 1)) + biases[0], 0, order)
        mask = sliced(valid, 0, order) if valid and not valid.is_all(1) else None
        outputs, state = _steps(cell, own, inputs, state, mask)
        passes.append([reshape(sliced(outputs, 0, order), (steps, 1, batch, size))])
        passes[-1] += [reshape(each, (1, batch, size)) for each in state]
    results = [concat(each, -3) for each in zip(*passes, strict=True)]
    return [move_axis(each, -2, 0) for each in results] if layout else results


def _valid(lengths: Term, steps: int) -> Term:
    """[steps, batch, 1]. The lookup changes no length, but fails for one that is impossible."""
    counts = lengths.terms.constant(np.arange(steps + 1, dtype=np.float32))
    return reshape(sliced(counts, 0, range(steps)), (steps, 1, 1)).apply("less", gather(counts, lengths, 0))


def _steps(cell: Cell, own: _Direction, inputs: Term, state: State, valid: Term | None) -> tuple[Term, State]:
    """A step that is not `valid` leaves the state as it is, and gives zeros."""
    steps, outputs = inputs.shape[0], None
    turn = inputs.terms.constant(np.roll(np.arange(steps), -1))
    width = inputs.shape[2]
    inputs = concat([inputs, cast(valid, inputs.type)], 2) if valid else inputs
    for _ in range(steps):
        first = _item(inputs, 0)
        new = cell(own, sliced(first, 1, range(width)), state)
        if valid:
            flag = sliced(first, 1, range(width, width + 1))
            new = [select(flag, each, old) for each, old in zip(new, state, strict=True)]
        state, inputs, last = new, gather(inputs, turn, 0), reshape(new[0], (1, *new[0].shape))
        outputs = (
            concat([sliced(outputs, 0, range(1, steps)), last], 0)
            if outputs
            else broadcast(last, (steps, *last.shape[1:]))
        )
    assert outputs
    return select(valid, outputs, 0) if valid else outputs, state


def _item(x: Term, index: int) -> Term:
    return reshape(sliced(x, 0, range(index, index + 1)), x.shape[1:])


TABLE: dict[str, Callable[..., Any]] = {"GRU": _gru, "LSTM": _lstm, "RNN": _rnn}
