"""A rule's `[figures]`: which way each figure is better, and how bad it may get."""

import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import NamedTuple

from ipubuild.core.changes import BySource, exact, of_figure
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.tables import Table


class Bound(NamedTuple):
    better: str  # "lower" or "higher".
    tolerance: Decimal
    is_percentage: bool
    limit: float | None

    def is_worse(self, value: float, reference: float) -> bool:
        """Says whether it is worse by more than the tolerance."""
        allowed = abs(exact(reference)) * self.tolerance / 100 if self.is_percentage else self.tolerance
        return self._loss(value, reference) > allowed

    def is_past_limit(self, value: float) -> bool:
        return self.limit is not None and self._loss(value, self.limit) > 0

    @property
    def shown_tolerance(self) -> str:
        return f"{self.tolerance:,f}{'%' * self.is_percentage}"

    def text(self) -> str:
        limit = (
            ""
            if self.limit is None
            else f", at {'most' if self.better == 'lower' else 'least'} {self.limit:,}"
        )
        return f"{self.better} is better, within {self.shown_tolerance}{limit}"

    def _loss(self, value: float, reference: float) -> Decimal:
        return (exact(value) - exact(reference)) * (1 if self.better == "lower" else -1)


class Breach(NamedTuple):
    source: str
    name: str
    is_past_limit: bool  # If not, it is only worse than the lock's.
    text: str


def of(target: Target) -> dict[str, Bound]:
    figures = Table(dict(target.settings), f"rules/{target.name}.toml").table("figures")
    return {name: _bound(figures.table(name)) for name in figures.entries}


def require_given(bounds: Collection[str], figures: BySource, target: str) -> None:
    """A bound on a misspelt name would be a check that cannot fail."""
    given = {name for each in figures.values() for name in each}
    for name in bounds:
        if name not in given:
            hint = (
                suggestion(name, given) if given else f'Add figures = ["{name}"] to the stage that prints it.'
            )
            raise BuildError(f"[figures] has {name}, but no stage of {target} gives that figure. {hint}")


def breaches(bounds: Mapping[str, Bound], figures: BySource, locked: BySource) -> list[Breach]:
    found = []
    for source, values in figures.items():
        for name in filter(values.__contains__, bounds):
            bound, value, before = bounds[name], values[name], locked.get(source, {}).get(name)
            what = (
                f"{name} of {source}: {value:,}" if before is None else of_figure(name, source, before, value)
            )
            if bound.is_past_limit(value):
                found.append(
                    Breach(source, name, True, f"{what}, which is past its limit of {bound.limit:,}")
                )
            elif before is not None and bound.is_worse(value, before):
                why = f"which is worse by more than its tolerance of {bound.shown_tolerance}"
                found.append(Breach(source, name, False, f"{what}, {why}"))
    return found


def _bound(table: Table) -> Bound:
    table.only("better", "tolerance", "limit")
    if (better := table.entries.get("better")) not in ("lower", "higher"):
        raise table.fault("better", 'must be "lower" or "higher".')
    limit = table.number("limit") if "limit" in table.entries else None
    given = table.entries.get("tolerance", 0)
    if isinstance(given, str) and (share := re.fullmatch(r" *(\d+\.?\d*|\.\d+) *% *", given)):
        return Bound(better, Decimal(share[1]), True, limit)
    if isinstance(given, str) or ("tolerance" in table.entries and table.number("tolerance") < 0):
        raise table.fault("tolerance", f'is {given!r}. Give a number from 0, or a percentage such as "1%".')
    return Bound(better, exact(given), False, limit)
