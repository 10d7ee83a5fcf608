"""Chooses what to push. These are pure functions: tests/remote/test_choice.py has their tables."""

from collections.abc import Container, Mapping, Sequence
from typing import Literal, NamedTuple

from ipubuild.core.store import leads, verdicts
from ipubuild.core.store.blob import Key
from ipubuild.core.store.records import Record, key_of
from ipubuild.core.store.remote.envelope import slot, verdict_slot

Outcome = Literal["sent", "already there", "different", "superseded", "evicted"]


class Checkout(NamedTuple):
    """What its rules say today."""

    name: str
    current: Mapping[Key, bool]  # The results that its targets come to, and whether each is shared.
    unshared: Container[str]  # Stages, by name.


class Present(NamedTuple):
    """What a remote has for one key. What has been revoked does not count."""

    believed: Sequence[Record] = ()
    common: Literal["free", "unsigned", "signed"] = "free"  # The slot that anyone may write.
    lacks_bytes: bool = False  # Whether a blob of the believed result was asked for in vain.


class Choice(NamedTuple):
    outcome: Outcome
    slots: Sequence[str] = ()  # Where to write the record.


def is_offered(record: Record, checkout: Checkout) -> bool:
    """A store may serve several projects, and each pushes only its own results."""
    if not record.may_be_shared or record.key != key_of(record.manifest):  # Its key needs its plain values.
        return False
    if record.key in checkout.current:
        return checkout.current[record.key]
    # It is from an earlier state of the rules, so both that state and today's must share it.
    return record.checkout == checkout.name and record.shared and record.name not in checkout.unshared


def choose(ours: Record, present: Present, signer: str, trusted: Sequence[str]) -> Choice:
    """`signer` is the public key whose signature goes with our record, if any does."""
    own, common = [slot(ours.key, signer)] if signer else [], slot(ours.key)
    will_count = not trusted or signer in trusted
    # Before any keys are listed, a signed record takes the place of one that is not.
    outranks = bool(signer) and not trusted and present.common == "unsigned"
    if ours.passed is not None and will_count:
        return _for_verdict(ours, present.believed, [*own, common], outranks)
    if not present.believed:
        slots = [*own, common] if present.common == "free" else own
        return Choice("sent" if slots else "already there", slots)
    theirs = present.believed[0]
    agrees = ours.outputs == theirs.outputs if ours.passed is None else ours.passed == theirs.passed
    if outranks or (not agrees and (present.lacks_bytes or leads.is_lead(ours)) and will_count):
        return Choice("sent", [*own, common])
    return Choice("already there" if agrees else "different")


def _for_verdict(ours: Record, believed: Sequence[Record], slots: list[str], outranks: bool) -> Choice:
    """It is sent if it decides, and is newer than those like it or knows of more failures than they do."""
    evidence = verdict_slot(ours.key, bool(ours.passed))
    alike = [theirs for theirs in believed if theirs.passed == ours.passed]
    knows_more = not verdicts.failures_of([ours]) <= verdicts.failures_of(alike)
    if verdicts.standing([ours, *believed]).passed != ours.passed:
        # It shows that the verdict which decides is flaky.
        return Choice("superseded", [evidence] if knows_more or not alike else [])
    is_newest = all(
        each.created < ours.created or (outranks and each.created == ours.created) for each in alike
    )
    return Choice("sent", [evidence, *slots]) if knows_more or is_newest else Choice("already there")
