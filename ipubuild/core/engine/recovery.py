"""Brings back blobs that were evicted or damaged, within the build that finds them missing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.events import Done
from ipubuild.core.store.blob import Digest, stored_digests
from ipubuild.core.store.blobs import MissingBlob

T = TypeVar("T")
MOST_REMAKES = 3  # For one stage, before giving up on a disk that keeps losing its output.


class Recovery:
    def __init__(self, done: Mapping[Stage, Done], remake: Callable[[Stage], None]) -> None:
        self._done = done
        self._remake = remake
        self._makers: defaultdict[Digest, list[Stage]] = defaultdict(list)

    def note(self, done: Done) -> None:
        for digest in stored_digests(done.outputs):
            self._makers[digest].append(done.stage)

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt` again after remaking the blobs that it lacks, and first any that their makers lack.

        A stage that runs again might give other bytes, so each attempt must resolve its inputs afresh.
        """
        pending: dict[Stage, None] = {}  # A stack.
        remade: Counter[Stage] = Counter()
        while True:
            try:
                while pending:
                    self._remake(next(reversed(pending)))
                    remade[pending.popitem()[0]] += 1
                return attempt()
            except MissingBlob as missing:
                for digest in missing.digests:
                    maker = self._maker(digest)
                    if maker is None or remade[maker] >= MOST_REMAKES:
                        message = f"The store keeps losing or damaging the blob {digest}. Is its disk sound?"
                        raise BuildError(message) from None
                    pending.pop(maker, None)
                    pending[maker] = None

    def _maker(self, digest: Digest) -> Stage | None:
        """The earliest, since a later one may only have passed the blob on."""
        makers = self._makers[digest]
        settled = filter(None, map(self._done.get, makers))
        current = (done.stage for done in settled if digest in stored_digests(done.outputs))
        return next(current, makers[0] if makers else None)
