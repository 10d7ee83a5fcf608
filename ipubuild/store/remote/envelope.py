"""A record as it lies on a remote: zstd of a line with the signer and the signature, then the record.

`results/KEY` goes to whoever comes first. A signer also writes `results/KEY.SIGNER`, so nobody else's record
can stand in the way of theirs.
"""

import math
import typing
from dataclasses import dataclass, replace

from ipubuild.store.blob import Blob, Key, Kind, is_portable, leaves
from ipubuild.store.records import Record, key_of
from ipubuild.store.remote.objects import TEXT_LIMIT, compress, decompress
from ipubuild.store.remote.signing import Signer, is_signed

RESULTS = "results"
_LATEST = 2**33  # Seconds, in the year 2242.


@dataclass(frozen=True)
class Envelope:
    record: Record
    signer: str  # As it claims.
    signature: str
    body: bytes

    def accepted(self, trusted: tuple[str, ...]) -> Record | None:
        """The record, noting who vouched for it, unless there are trusted keys and none of them did."""
        if not trusted:
            return replace(self.record, signer="")
        if self.signer in trusted and is_signed(self.body, self.signer, self.signature):
            return replace(self.record, signer=self.signer)
        return None


def slot(key: Key, signer: str = "") -> str:
    return f"{RESULTS}/{key}.{signer[-32:]}" if signer else f"{RESULTS}/{key}"


def seal(record: Record, signer: Signer | None) -> bytes:
    body = replace(record, signer=None).encode()
    line = f"{signer.public} {signer.sign(body)}" if signer else ""
    return compress(f"{line}\n".encode() + body)


def unseal(data: bytes, key: Key) -> Envelope | None:
    """None unless it holds a well-formed record of this very key."""
    line, _, body = (decompress(data, TEXT_LIMIT) or b"").partition(b"\n")
    signer, _, signature = line.decode("latin-1").partition(" ")
    try:
        record = Record.decode(body, key)
        return Envelope(record, signer, signature, body) if record and _is_well_formed(record) else None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def _is_well_formed(record: Record) -> bool:
    outputs = dict(leaves(record.outputs))
    texts = [record.name, record.summary, *record.manifest.values()]
    return (
        key_of(record.manifest) == record.key
        and all(isinstance(text, str) for text in texts)
        and all(0 <= number < _LATEST for number in (record.created, record.seconds))
        and 0 <= record.peak_rss < math.inf
        and (isinstance(record.passed, bool) if "verdict" in record.manifest else record.passed is None)
        and all(blob.kind in typing.get_args(Kind) and blob.size >= 0 for blob in outputs.values())
        and all(_is_plain(name, outputs) for name in outputs)
        and is_portable(record.outputs)
    )


def _is_plain(name: str, outputs: dict[str, Blob]) -> bool:
    parts = name.split("/") if name else []
    if "\0" in name or not {"", ".", ".."}.isdisjoint(parts):
        return False
    return not any("/".join(parts[:end]) in outputs for end in range(1, len(parts)))
