import numpy as np
from attrs import frozen


@frozen
class Style:
    mark: str
    width: int


@frozen
class Tally:
    style: Style
    squares: np.ndarray


@frozen
class Counts:
    words: dict[str, int]
    total: str
