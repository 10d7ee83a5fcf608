"""A rule's `[figures]`: which way each figure is better, and how bad it may get."""

import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import NamedTuple

from ipubuild.core.changes import BySource, exact, of_figure, relative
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
        within = f"within {self.shown_tolerance}" if self.tolerance else "with no tolerance"
        return f"{self.better} is better, {within}{limit}"

    def _loss(self, value: float, reference: float) -> Decimal:
        return (exact(value) - exact(reference)) * (1 if self.better == "lower" else -1)


class Breach(NamedTuple):
    is_past_limit: bool  # If not, it is only worse than the lock's.
    size: float  # Of the change, as a share.
    source: str
    name: str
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
    """Returns those past a limit first, and then the largest shares."""
    found = []
    for name, bound in bounds.items():
        now, before = (_named(name, each) for each in (figures, locked))
        former = _renamed(now, before)
        for source, value in now.items():
            old = before.get(former.get(source, source))
            whose = f"{source}, in place of {former[source]}" if source in former else source
            what = f"{name} of {source}: {value:,}" if old is None else of_figure(name, whose, old, value)
            size = 0 if old is None else relative(old, value)
            if bound.is_past_limit(value):
                found.append(
                    Breach(True, size, source, name, f"{what}, which is past its limit of {bound.limit:,}")
                )
            elif old is not None and bound.is_worse(value, old):
                why = f"which is worse by more than its tolerance of {bound.shown_tolerance}"
                found.append(Breach(False, size, source, name, f"{what}, {why}"))
    return sorted(found, key=lambda each: (not each.is_past_limit, -each.size))


def lacking(bounds: Collection[str], figures: BySource, other: BySource) -> list[tuple[str, str]]:
    """Returns the name and source of each bounded figure that the `other` side does not have."""
    return [
        (name, source)
        for name in bounds
        for source in _named(name, figures)
        if name not in other.get(source, {})
    ]


def _named(name: str, figures: BySource) -> dict[str, float]:
    return {source: values[name] for source, values in figures.items() if name in values}


def _renamed(now: Mapping[str, float], before: Mapping[str, float]) -> dict[str, str]:
    """If as many sources have come as gone, it takes them for the same, and pairs them in order of size."""
    new, gone = (
        [source for source in sorted(a, key=a.__getitem__) if source not in b]
        for a, b in ((now, before), (before, now))
    )
    return dict(zip(new, gone, strict=True)) if len(new) == len(gone) else {}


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
