"""Decides between verdicts on the same inputs. A pass overrules only the failures that its run knew of."""

from collections.abc import Sequence
from dataclasses import replace

from ipubuild.core.store.records import Record


def failures_of(verdicts: Sequence[Record]) -> set[float]:
    """Returns all the failures that these are or know of. Each goes by its time, which is only its name."""
    own = {time for each in verdicts if (time := each.contradicted if each.passed else each.created)}
    return own.union(*(each.failures for each in verdicts))


def standing(verdicts: Sequence[Record]) -> Record:
    """Returns the one that decides. It knows all that the others do, and notes if one contradicts it."""
    failures, passes = failures_of(verdicts), [each for each in verdicts if each.passed]
    has_passed = failures <= failures_of(passes)
    winner = max((each for each in verdicts if each.passed == has_passed), key=lambda each: each.created)
    times = [each.contradicted if each.passed == has_passed else each.created for each in verdicts]
    return replace(_knowing(winner, failures), contradicted=max(filter(None, times), default=None))


def informed(verdict: Record, others: Sequence[Record]) -> Record:
    """Returns a verdict that can take the place of those like it, and lose none of their failures."""
    alike = [each for each in others if each.passed == verdict.passed]
    return _knowing(verdict, failures_of([verdict, *alike]))


def _knowing(verdict: Record, failures: set[float]) -> Record:
    return replace(
        verdict, failures=tuple(sorted(failures if verdict.passed else failures - {verdict.created}))
    )
