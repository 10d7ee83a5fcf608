"""What a decoder takes and gives in each run, and how a sequence of tokens becomes runs."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ipubuild.ipu.package.steps import Array

TOKEN, POSITION, LOGITS = "input_ids", "position_ids", "logits"


def run(position: int, token: int) -> dict[str, Array]:
    return {TOKEN: np.array([[token]]), POSITION: np.array([[position]])}


def runs(inputs: Mapping[str, Array], taken: Collection[str]) -> list[dict[str, Array]]:
    """A run for each token, if they lack the positions that are `taken`. Other inputs are one run."""
    if {*inputs} == {TOKEN} and {*taken} == {TOKEN, POSITION}:
        return [run(*each) for each in enumerate(inputs[TOKEN].ravel())]
    return [dict(inputs)]


def joined(outputs: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """The outputs of those runs."""
    return {LOGITS: np.concatenate([each[LOGITS] for each in outputs], 1)} if outputs[1:] else outputs[0]
