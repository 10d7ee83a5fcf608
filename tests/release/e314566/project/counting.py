import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from shapes import Counts, Style, Tally

from ipubuild import BuildError, Memo, Verdict, note, progress


def count(texts: dict[str, str], memo: Memo) -> Counts:
    words = " ".join(texts.values()).split()
    progress(1, 2, "counting")
    progress(done=2, total=2, what="counted")
    progress(2, 2)
    scratch = Path("state/seen")
    note(f"memo {memo.data.decode() or 'empty'}, scratch {'kept' if scratch.exists() else 'empty'}")
    scratch.touch()
    memo.data = b"kept"
    return Counts(dict(Counter(words)), f"{len(words)} words")


def line(word: str, times: int, expected: int, style: Style) -> str:
    assert times == expected
    return word.ljust(style.width) + style.mark * times


def sizes(files: dict[str, bytes]) -> dict[str, int]:
    note(text="measured")
    return {"joined": len(files["joined"])}


def echo(value: int) -> int:
    return value


def tally() -> Tally:
    return Tally(Style("#", 3), np.arange(4, dtype=np.int32) ** 2)


def noise(memo: Memo) -> bytes:
    memo.data = b"noise"
    return hashlib.shake_256(b"noise").digest(5000)


def arguments(
    plain: dict[str, Any],
    raw: bytes,
    path: Path,
    text: str,
    data: list[bytes],
    folder: Path,
    everything: dict[str, bytes],
    built: Path,
    tools: dict[str, Path],
    unkeyed: list[int],
    tally: Tally,
    copy: Path,
    lines: dict[str, str],
    echoes: dict[str, int],
    memo: Memo,
) -> dict[str, Any]:
    assert unkeyed == [1, 2]
    assert memo.data in (b"", b"noise")
    return {
        "values": [plain, raw.hex()],
        "files": [path.name, path.read_text(), text, data[0].decode()],
        "folders": [(folder / "one.txt").read_text(), sorted(everything), (built / "joined").read_text()],
        "tools": [tools["program"].is_file(), tools["file"].read_text()],
        "results": [tally.style.mark, str(tally.squares.dtype), tally.squares.tolist(), copy.read_text()],
        "families": [lines, echoes],
    }


def tree(noise: bytes) -> Path:
    Path("tree/inner").mkdir(parents=True)
    Path("tree/inner/start").write_text(noise[:8].hex())
    return Path("tree")


def judge(word: str, text: str) -> Verdict:
    if word in text:
        return Verdict(True, f"it has {word}", {"at": text.index(word)})
    return Verdict(passed=False, summary=f"it lacks {word}", details={"at": None})


def refuse() -> bytes:
    raise BuildError("This stage always refuses.")
