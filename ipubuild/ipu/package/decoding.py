"""What a decoder's package takes and gives in each run."""

import numpy as np

from ipubuild.ipu.package.steps import Array

TOKEN, POSITION, LOGITS = "input_ids", "position_ids", "logits"


def run(position: int, token: int) -> dict[str, Array]:
    return {TOKEN: np.array([[token]]), POSITION: np.array([[position]])}
