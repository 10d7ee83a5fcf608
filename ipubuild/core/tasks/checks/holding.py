"""The gate's check `figures`, and the rows of its reports' tables of figures."""

from contextlib import suppress
from typing import NamedTuple

from ipubuild.core.changes import BySource, of_sources
from ipubuild.core.declare.target import Target
from ipubuild.core.engine.policy import PULL
from ipubuild.core.errors import BuildError, and_more, listed
from ipubuild.core.tasks.checks import bounds, figures, lock, opt_outs
from ipubuild.core.tasks.checks.outcome import Outcome
from ipubuild.core.tasks.checks.products import Products, without_verdicts
from ipubuild.core.tasks.context import Context

MOST = 24


class Row(NamedTuple):
    source: str
    name: str
    value: float
    locked: float | None
    base: float | None
    bound: str
    status: str  # "held", "not locked", "worse" or "past its limit". It is empty if there is no bound.

    @property
    def is_bad(self) -> bool:
        return self.status in ("worse", "past its limit")

    def urgency(self) -> tuple[bool, bool]:
        """A key that sorts those at fault first, and then those that moved."""
        return not self.is_bad, all(each in (None, self.value) for each in (self.locked, self.base))


def check(context: Context, target: Target) -> Outcome:
    """Holds each figure that the rule's `[figures]` names to its limit and its lock."""
    held, where, old = bounds.of(target), lock.file_of(context, target), lock.current(context, target)
    products = Products(context, target)
    figures.measure(context, target, undeclared=True)
    found, failed, _ = figures.look_up(context, products)
    locked = old.figures if old else {}
    facts = {"figures": found, "locked_figures": locked}
    if breaches := bounds.breaches(held, found, locked):
        details = [*(each.text for each in breaches[:MOST]), *and_more(breaches, MOST, "figures")]
        names = dict.fromkeys(each.name for each in breaches)
        if is_limit := any(each.is_past_limit for each in breaches):
            names = dict.fromkeys(each.name for each in breaches if each.is_past_limit)
        else:
            details.append(f"To accept it, {lock.remedy(context, target, names)}.")
        how = "past the limit" if is_limit else f"worse than in {where}"
        return Outcome("failed", f"{how}: {listed([*names], MOST)}", details, facts)
    if failed:
        names_of_failed = listed([done.stage.name for done in failed], MOST)
        return Outcome(
            "failed", f"the figures of a failed verdict do not count: {names_of_failed}", [], facts
        )
    bounds.require_given(held, found, target.name)
    unlocked, unmeasured = bounds.lacking(held, found, locked), bounds.lacking(held, locked, found)
    if is_lockless := not old and opt_outs.skipped("check", target.name, target.settings):
        unlocked = [(name, source) for name, source in unlocked if held[name].limit is None]
    for pairs, fault in (
        (unlocked, "has no {}" if old else "is missing, so nothing holds {}"),
        (unmeasured, "has {}, which nothing gives now"),
    ):
        if pairs:
            named = listed([f"{name} of {source}" for name, source in pairs], 3)
            details = [f"To bring it up to date, {lock.remedy(context, target)}."]
            return Outcome("failed", f"{where} {fault.format(named)}", details, facts)
    what = "their limits" if is_lockless else f"their limits and {where}"
    details = of_sources(locked, found) if old else []
    return Outcome("passed", f"{', '.join(held)}: within {what}", details, facts)


def rows(context: Context, target: Target, base: BySource) -> list[Row]:
    """It runs nothing, so a verdict that has no result gives no row."""
    if context.engine.settle(without_verdicts(target.outputs), PULL):
        return []
    held, found = {}, {}
    with suppress(BuildError):  # The checks say what is wrong.
        found = figures.look_up(context, Products(context, target)).figures
        held = bounds.of(target)
    locked = old.figures if (old := lock.found_in(context.root, context, target)) else {}
    statuses = {
        (each.source, each.name): "past its limit" if each.is_past_limit else "worse"
        for each in bounds.breaches(held, found, locked)
    }

    def row(source: str, name: str, value: float) -> Row:
        before, at_base = (each.get(source, {}).get(name) for each in (locked, base))
        if name not in held:
            return Row(source, name, value, before, at_base, "", "")
        usual = "not locked" if before is None else "held"
        return Row(
            source, name, value, before, at_base, held[name].text(), statuses.get((source, name), usual)
        )

    return [row(source, *each) for source, values in found.items() for each in sorted(values.items())]
