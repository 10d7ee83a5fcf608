"""What a stage printed: which lines matter, how much is kept, and how much a build shows."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

KEPT = 1_000_000  # Bytes. Of more, the first and the last half are kept, and the diagnostics between them.
SEARCHED = 20_000_000  # Bytes from the start, for those diagnostics. A runaway log may have gigabytes.
SHOWN = 20_000  # Characters from the end. The first lines, and the diagnostics before them, are shown too.
FIRST_LINES, LAST_LINES = 5, 20
MOST = {"error": 50, "warning": 50}
GAP = "..."
_EXPLAINED, _EXPLANATION = 3, 4  # The first few diagnostics of a kind come with the lines that follow them.
_LONGEST_LINE = 500

# These are compiled on first use, as a no-op build needs none.
_CONTROLS = r"""(?x)
    \x1b\[ [0-?]* [ -/]* [@-~]                     # ECMA-48's control sequences, such as colours,
    | \x1b[\]PX^_] [^\x07\x1b\n]* (\x07|\x1b\\)    # its control strings, such as links,
    | \x1b [ -/]* [0-~]                            # other escapes,
    | [\x00-\x08\x0b\x0c\x0e-\x1f\x7f]             # and control characters but for tabs and line ends.
"""
_DIAGNOSTIC = r"""(?x)
    (?<![\w./=-]) (?<!\b0\ ) (?<!\b[Nn]o\ )        # It is no part of a flag or a path, and is not denied.
    (?: (?: (?i:{word}) | [\w.]*[A-Z]\w*(?:{classes}) )
        (?: -[A-Z]+ | \ ?[\[(][\w-]+[\])] | \ [A-Z\#]*\d[\w-]* )?   # A code may follow,
        \ ?: (?!:|\ *0(?![\w.]))                                    # and then a colon, but no count of none.
      | \[ (?i:{word}) \] | {phrases} )
"""
_KINDS = {
    "error": _DIAGNOSTIC.format(
        word="error|fatal|panic|fail(?:ed)?",
        classes="Error|Exception",
        phrases=r"(?:ERROR|FATAL|FAIL(?:ED)?)(?![\w./=-]|:\ *0\b) | CMake\ Error | panicked\ at"
        r"| undefined\ reference | Assertion.*\ failed | Segmentation\ fault | ^not\ ok",
    ),
    "warning": _DIAGNOSTIC.format(
        word="warn(?:ing)?",
        classes="Warning",
        phrases=r"WARN(?:ING)?(?![\w./=-]|:\ *0\b) | CMake\ (?:\w+\ )?Warning | npm\ warn"
        r"| (?:is|are|been|a)\ deprecated | DEPRECAT(?:ED|ION): | [1-9]\d*\ warnings?\b",
    ),
}
# Every diagnostic has one of these. They are far quicker to search for.
_HINTS = "(?:rror|RROR|atal|ATAL|anic|ANIC|ail|AIL|xception|ndefined|fault|not ok|arn|ARN|eprecat|EPRECAT).*"


def plain(line: str) -> str:
    """Drops escape codes. Of a line that a progress bar rewrote, the last state is left."""
    return re.sub(_CONTROLS, "", line).rstrip("\r").rpartition("\r")[2]


def kind_of(line: str) -> str:
    """Returns "error" or "warning" if a line begins such a diagnostic. The earlier word decides."""
    line = plain(line)[:_LONGEST_LINE]
    found = {match.start(): kind for kind, pattern in _KINDS.items() if (match := re.search(pattern, line))}
    return found[min(found)] if found else ""


def diagnostics(text: str) -> Iterator[tuple[str, int, str]]:
    """Gives the kind, the offset and the line of each."""
    for hint in re.finditer(_HINTS, text):
        start = text.rfind("\n", 0, hint.start()) + 1
        if kind := kind_of(line := text[start : hint.end()]):
            yield kind, start, line


def first(kind: str, text: str) -> str:
    return next((line for each, _, line in diagnostics(text) if each == kind), "")


def excerpt(text: str, head: int, most: Mapping[str, int], mask: Callable[[str], str] = str) -> list[str]:
    """Returns the first `head` lines and the `most` diagnostics of each kind, with a GAP for the rest."""
    spans, counts = [(0, head)], dict.fromkeys(most, 0)
    for kind, start, _ in diagnostics(text):
        if counts.get(kind, 0) < most.get(kind, 0):
            counts[kind] += 1
            spans.append((start, 1 + _EXPLANATION if counts[kind] <= _EXPLAINED else 1))
        if counts == most:
            break
    lines, end = [], 0
    for start, count in spans:
        lines += [GAP] if start > end else []
        for _ in range(count):
            stop = text.find("\n", start) + 1 or len(text)
            if stop > end:
                line = mask(text[start:stop].removesuffix("\n"))
                lines.append(line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + GAP)
            start, end = stop, max(stop, end)
    return [*lines, GAP] if end < len(text) else lines


def kept(file: Path, mask: Callable[[str], str], margin: int) -> bytes:
    """A cut could leave part of a value unmasked, so `margin` more characters go on each side of it."""
    with file.open("rb") as stream:
        if (size := file.stat().st_size) <= KEPT:
            return os.fsencode(mask(os.fsdecode(stream.read(KEPT))))
        head = mask(os.fsdecode(stream.read(KEPT // 2)))
        overlap = margin + _LONGEST_LINE  # So that a line that is cut is whole here.
        start = stream.seek(max(0, KEPT // 2 - overlap))
        middle = stream.read(max(0, min(SEARCHED, size - KEPT // 2 + overlap) - start))
        stream.seek(size - KEPT // 2)
        tail = mask(os.fsdecode(stream.read(KEPT // 2)))
    whole_lines = os.fsdecode(middle[middle.find(b"\n") + 1 : middle.rfind(b"\n") + 1])
    gap = "\n".join(
        ["", f"[about {size - KEPT:,} bytes were not kept]", *excerpt(whole_lines, 0, MOST, mask), ""]
    )
    head, tail = head[: max(0, len(head) - margin)], tail[margin:]
    # Nor can a password be told in a URL that is cut.
    return os.fsencode(re.sub(r"://\S{,500}\Z", "", head) + gap + re.sub(r"\A\S{,500}[@&]", "", tail))


def last_lines(log: bytes) -> str:
    return "\n".join(log[-SHOWN:].decode(errors="replace").rstrip().splitlines()[-LAST_LINES:])


def shown(log: bytes) -> str:
    text = log.decode(errors="replace").rstrip()
    if (cut := len(text) - SHOWN) <= 0:
        return text
    cut = text.find("\n", cut, cut + _LONGEST_LINE) + 1 or cut
    return "\n".join([*excerpt(text[:cut], FIRST_LINES, MOST), text[cut:]])
