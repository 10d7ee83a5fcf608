"""The records on a remote: which to believe, and writing and revoking them. Every fault is raised."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

from ipubuild.core.errors import BuildError
from ipubuild.core.store import origin, verdicts
from ipubuild.core.store.blob import Key
from ipubuild.core.store.records import Record, Records, Revoked
from ipubuild.core.store.remote import revocations
from ipubuild.core.store.remote.backend import THREADS, Fault
from ipubuild.core.store.remote.choice import Present
from ipubuild.core.store.remote.envelope import Envelope, body_of, slot, verdict_slot
from ipubuild.core.store.remote.link import Link
from ipubuild.core.store.remote.revocations import Revocation
from ipubuild.core.store.remote.settings import Settings
from ipubuild.core.store.remote.signing import Signer, is_signed, own_signer
from ipubuild.core.store.remote.slots import Slots

_UNREADABLE = (
    "its index of revocations cannot be read. Either a login page answers in its place, "
    "or it is damaged, and `cache:verify-remote` mends that"
)


class Results:
    def __init__(
        self, link: Link, slots: Slots, settings: Settings, local: Records, on_damage: Callable[[str], None]
    ) -> None:
        self.fault = ""  # Why the revocations are not known. No record is believed without them.
        self.absence = ""  # Why there were none to be had, if the remote itself was missing.
        self._claimed: dict[Key, Revocation] = {}  # Whoever signed them.
        self._link, self._slots, self._settings, self._local = link, slots, settings, local
        self._on_damage = on_damage
        self._revocations: dict[Key, Revocation] | None = None
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(THREADS)

    def revocations(self) -> dict[Key, Revocation]:
        """The first call fetches them, and the local store drops what they withdraw."""
        with self._lock:
            if self._revocations is None and not self.fault:
                if (lines := revocations.read_index(self._link)) is None:
                    self.fault = _UNREADABLE
                else:
                    found = revocations.believed(lines, self._settings.trusted)
                    self.absence, self._claimed = self._link.absence, revocations.believed(lines, ())
                    self._local.revoke({key: revocation.scope for key, revocation in found.items()})
                    self._revocations = found
            if self._revocations is None:
                raise Fault(self.fault)
            return self._revocations

    def is_disputed(self, record: Record) -> bool:
        """Whether a record that stands would fall to a revocation that is not believed."""
        return (found := self._claimed.get(record.key)) is not None and record.falls_to(found.scope)

    def present(self, key: Key) -> Present:
        self.revocations()
        if (content := self._slots.read(slot(key), key)) is None:
            return Present()
        if (first := content.envelope) is None:
            self._on_damage(slot(key))
        envelopes = [first] if first and not self._local.is_revoked(first.record) else []
        common = (
            Present((), "signed" if first.signature else "unsigned") if first and envelopes else Present()
        )
        believed = self._believed(envelopes)
        is_verdict = first is None or first.record.passed is not None  # Or may be.
        if is_verdict or not believed:
            others = self._threads.map(lambda name: self._read(name, key), self._other_slots(key, is_verdict))
            believed += self._believed([each for each in others if each])
        return common._replace(believed=believed)

    def signed(self, record: Record) -> tuple[bytes, str]:
        """A record's body, and its signature. Another's record is passed on as it came, or else unsigned."""
        if record.signer is not None:
            body = body_of(record)
            return body, record.signature if record.signature and is_signed(body, record.signature) else ""
        if self._settings.anonymous:
            record = replace(record, origin=origin.without_names(record.origin))
        body = body_of(record)
        return body, self._signer.sign(body) if self._signer else ""

    def revoke(self, key: Key, by: Mapping[str, Any]) -> Revocation:
        """It covers each result that is known here or there, even one from a clock that runs ahead."""
        trusted = self._settings.trusted
        if self.absence:
            raise Fault(self.absence)
        if trusted and not (self._signer and self._signer.public in trusted):
            raise BuildError("Nobody would believe the revocation: this machine has no key in trusted_keys.")
        known = list(filter(None, [*self.present(key).believed, self._local.find(key, "")]))
        before = self._local.revoked.get(key, Revoked())
        until = max(time.time(), before.until + 0.001, *(record.created for record in known))
        failures = verdicts.failures_of([each for each in known if each.passed is not None])
        revocation = Revocation(key, until, by, tuple(sorted(failures.union(before.failures or ()))))
        revocations.publish(self._link, revocation, self._signer)
        self.revocations()[key] = revocation
        self._local.revoke({key: revocation.scope})
        return revocation

    def delete(self, key: Key) -> None:
        """The common slot goes first, as a reader looks no further if it is empty."""
        for name in slot(key), *self._other_slots(key, is_verdict=True):
            self._link.delete(name)

    @cached_property
    def _signer(self) -> Signer | None:
        return own_signer()

    def _other_slots(self, key: Key, is_verdict: bool) -> list[str]:
        own = [slot(key, signer) for signer in self._settings.trusted]
        return own + [verdict_slot(key, passed) for passed in (True, False) if is_verdict]

    def _read(self, name: str, key: Key) -> Envelope | None:
        return content.envelope if (content := self._slots.read(name, key)) else None

    def _believed(self, envelopes: list[Envelope]) -> list[Record]:
        records = (envelope.accepted(self._settings.trusted) for envelope in envelopes)
        return [record for record in records if record and not self._local.is_revoked(record)]


def standing(present: Present) -> Record | None:
    """The first result, or the verdict that decides."""
    if not present.believed:
        return None
    return present.believed[0] if present.believed[0].passed is None else verdicts.standing(present.believed)
