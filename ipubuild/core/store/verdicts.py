"""Decides between verdicts on the same inputs."""

from collections.abc import Sequence
from dataclasses import replace

from ipubuild.core.store.records import Record


def newest(verdicts: Sequence[Record]) -> Record:
    """The one that was made last, noting when it was last contradicted. In a tie, a failure wins."""
    winner = max(verdicts, key=lambda verdict: (verdict.created, not verdict.passed))
    times = [each.contradicted if each.passed == winner.passed else each.created for each in verdicts]
    return replace(winner, contradicted=max(filter(None, times), default=None))
