from collections import Counter
from pathlib import Path


def read(folder: Path) -> dict[str, str]:
    return {file.stem: file.read_text("utf-8") for file in folder.glob("*.txt")}


def count(text: str) -> dict[str, int]:
    return dict(Counter(text.lower().split()))


def top(counts: dict[str, dict[str, int]], limit: int) -> list[tuple[str, int]]:
    return sum(map(Counter, counts.values()), Counter()).most_common(limit)
