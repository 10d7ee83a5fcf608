"""What a package records about the graph's operations. Only profiles read it."""

from attrs import frozen


@frozen
class Operation:
    """`module` is the path that the model's exporter gave it, if any. `macs` is for one iteration.

    `sums` are the sites, named after other operations, that add up its partial products. `ports` are the
    inputs that it reads first, and the outputs that it writes.
    """

    name: str
    operator: str
    module: tuple[str, ...] = ()
    macs: int = 0
    sums: tuple[str, ...] = ()
    ports: tuple[str, ...] = ()
