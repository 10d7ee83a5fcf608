import random
from pathlib import Path

from ipubuild import Memo
from ipubuild.core.declare.results import Joined
from ipubuild.core.store.blob import Blob


def seeds(file: Path) -> dict[str, str]:
    return {str(index): seed for index, seed in enumerate(file.read_text().split())}


def part(seed: str, memo: Memo) -> bytes:
    memo.data = seed.encode()
    return random.Random(seed).randbytes(1_000_000)


def whole(parts: dict[str, Blob]) -> Joined:
    return Joined([b"head", *parts.values()])
