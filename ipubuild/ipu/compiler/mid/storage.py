"""The one answer to where a value's bytes are, for kernels, copies, exchange, placement and hazard checks."""

from collections.abc import Mapping

from attrs import frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.mid.ir import Value


@frozen
class Binding:
    """A value starts `origin` bytes into `root`, which may be before it. Its format and strides stay its own.

    `pointer` is the nearest link of the alias chain that a Repeat advances.
    """

    root: str
    origin: int = 0
    pointer: str | None = None

    def overlaps(self, span: tuple[int, int], other: "Binding", other_span: tuple[int, int]) -> bool:
        """Whether two byte ranges, each relative to its own value, share a byte."""
        first = max(self.origin + span[0], other.origin + other_span[0])
        return self.root == other.root and first < min(self.origin + span[1], other.origin + other_span[1])


def bind(values: Mapping[str, Value], name: str) -> Binding:
    chain, origin, pointer = [name], 0, None
    while True:
        value = values.get(chain[-1])
        if value is None:
            raise BuildError(f"{name}: its storage is missing ({' -> '.join(chain)})")
        if pointer is None and value.count > 1:
            pointer = chain[-1]
        if value.alias is None:
            return Binding(chain[-1], origin, pointer)
        if value.alias in chain:
            raise BuildError(f"{name}: its aliases form a cycle ({' -> '.join([*chain, value.alias])})")
        if value.alias in values and values[value.alias].owners != value.owners:
            raise BuildError(
                f"{name}: {chain[-1]} and {value.alias} share storage, so they need the same owners"
            )
        chain.append(value.alias)
        origin += value.shift
