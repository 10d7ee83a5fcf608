"""A record as it lies on a remote: zstd of a line with the signer and the signature, then the record.

`results/KEY` goes to whoever comes first. A signer also writes `results/KEY.SIGNER`, so nobody else's record
can stand in the way of theirs. A pass and a failure each have one more slot, so neither can erase the other.
"""

import math
import typing
from dataclasses import dataclass, replace

from ipubuild.core.store.blob import Blob, Key, Kind, digest_of, is_portable, leaves
from ipubuild.core.store.records import Record, canonical
from ipubuild.core.store.redaction import redacted
from ipubuild.core.store.remote.objects import CHUNK_SIZE, TEXT_LIMIT, compress, decompress
from ipubuild.core.store.remote.signing import is_believed, signer_of

RESULTS = "results"
LATEST_TIME = 2**33  # Seconds, in the year 2242.


@dataclass(frozen=True)
class Envelope:
    record: Record
    signature: str  # With the public key, or empty. Nothing has checked it.
    body: bytes

    def accepted(self, trusted: tuple[str, ...]) -> Record | None:
        """The record, noting who vouched for it, unless there are trusted keys and none of them did."""
        if not is_believed(self.body, self.signature, trusted):
            return None
        signer = signer_of(self.signature) if trusted else ""
        return replace(self.record, signer=signer, signature=self.signature, checkout="")


def slot(key: Key, signer: str = "") -> str:
    return f"{RESULTS}/{key}.{signer[-32:]}" if signer else f"{RESULTS}/{key}"


def verdict_slot(key: Key, passed: bool) -> str:
    """It is named as a signer's is, which is a name that every release prunes and verifies."""
    return slot(key, 32 * str(int(passed)))


def body_of(record: Record) -> bytes:
    """What is signed: the record, less what only its store knows."""
    manifest = redacted(record.manifest)
    return replace(record, manifest=manifest, shared=True, signer=None, signature="", checkout="").encode()


def seal(body: bytes, signature: str) -> bytes:
    return compress(f"{signature}\n".encode() + body)


def unseal(data: bytes, key: Key) -> Envelope | None:
    line, _, body = (decompress(data, TEXT_LIMIT) or b"").partition(b"\n")
    return parse(line, body, key)


def parse(line: bytes, body: bytes, key: Key) -> Envelope | None:
    """None unless the body is a well-formed record of this very key."""
    try:
        record = Record.decode(body, key)
        return Envelope(record, line.decode("latin-1"), body) if record and _is_well_formed(record) else None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def _is_well_formed(record: Record) -> bool:
    outputs = dict(leaves(record.outputs))
    texts = [record.name, record.summary, *record.manifest.values(), *record.harness.values()]
    return (
        Key(digest_of(canonical(record.manifest))) == record.key
        and all(isinstance(text, str) for text in texts)
        and all(
            0 <= each < LATEST_TIME for each in (record.created, record.seconds, record.contradicted or 0)
        )
        and (record.log is None or (isinstance(record.log, Blob) and 0 <= record.log.size <= CHUNK_SIZE))
        and isinstance(record.origin, dict)
        and all(0 <= each < math.inf for each in (record.peak_rss, record.cpu_seconds or 0))
        and all(type(each) in (int, float) and math.isfinite(each) for each in record.figures.values())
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
