"""The edits that have failed, and the rule that keeps a search from repeating them."""

from collections.abc import Collection, Iterable, Iterator

from attrs import frozen


@frozen
class Failure:
    """`entries` are those of the edit, as text.

    One that was no faster has its `cycles`. One that failed validation has the `cosine` that it reached, and
    the rule's `limits` if it broke those.
    """

    attempt: int
    entries: tuple[str, ...]
    cycles: int | None = None
    cosine: float | None = None
    limits: dict[str, float | None] | None = None


def implied(part: Failure, earlier: Iterable[Failure]) -> Iterator[Failure]:
    """If a joined edit was no faster than one part of it, the rest of it has failed too."""
    for whole in earlier:
        is_no_faster = part.cycles and whole.cycles and whole.cycles >= part.cycles
        if is_no_faster and {*part.entries} < {*whole.entries}:
            yield Failure(part.attempt, tuple(entry for entry in whole.entries if entry not in part.entries))


def repeats(entries: Collection[str], failed: Iterable[Collection[str]]) -> bool:
    """Whether an edit has all the entries of one that failed, or more than half of them, rounded up.

    Any of those entries may be the one at fault, so each further failure halves the suspects.
    """
    for suspects in filter(None, failed):
        taken = sum(entry in entries for entry in suspects)
        if taken == len(suspects) or taken > (len(suspects) + 1) // 2:
            return True
    return False
