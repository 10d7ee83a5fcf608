"""The result of placement."""

from attrs import frozen


@frozen
class Slot:
    """A buffer's address, and its first and last step, counted through all blocks."""

    address: int
    first: int
    last: int


@frozen
class Placement:
    code_address: int
    table_address: int
    table_end: int
    slots: dict[str, Slot]
