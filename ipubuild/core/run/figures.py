"""Reads a stage's figures from what it printed."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.run.protocol import Result, Room, Unwritten

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_NUMBER = re.compile(r"[-+]?([1-9]\d{,2}(,\d{3})+|\d+(_\d+)*|(?=\.\d))(\.\d*)?([eE][-+]?\d+)?", re.ASCII)
# It takes in too much, so that what is nearly a number is refused, and not read in part or passed over.
_LIKE_A_NUMBER = r"""(?x:
    [-+]? (?: 0[xX] \w+
            | (?: \d{1,3} (?: [\ \xa0\u202f] \d{3} \b )+    # 1 000
                | \.? \d (?: [.,_':]? \d )* )               # 0,99 and 1:23
              (?: [A-Za-z]{1,3} [-+]? [\d.]* \d )?          # 1e3, but also 1m23.4s and 1.0D+03
              (?: \ ? [kKMG] (?! [\w=:] ) )?                # 1.2M
            | [\w.]+ \( [-+]? \d [^)]*                      # tensor(1.)
            | (?i: nan | inf | infinity | none | null | n/a ) \b ) )"""


def with_figures(stage: Stage, result: Result, room: Room) -> Result:
    """Adds those that the stage declares, and has not given itself. Only a failed verdict may lack one."""
    figures = dict(result.figures)
    patterns = {name: _pattern(stage, name) for name in stage.figures if name not in figures}
    printed = _last_matches(patterns, room.log) if patterns else {}
    for name in patterns:
        if (value := _number(printed.get(name, ""))) is not None:
            figures[name] = value
        elif result.passed is False:
            continue
        elif name in printed:
            text = room.mask(printed[name])
            raise BuildError(f"It printed {text!r:.60} for its figure {name}, and that is no plain number.")
        elif isinstance(stage.figures, Mapping):
            raise Unwritten(f"It did not print its figure {name}: no line matches {stage.figures[name]}")
        else:
            raise Unwritten(f"It did not print its figure {name}, as {name}=NUMBER or {name}: NUMBER.")
    return replace(result, figures=figures)


def _pattern(stage: Stage, name: str) -> re.Pattern[str]:
    if isinstance(stage.figures, Mapping):
        return re.compile(stage.figures[name])
    # `idle_cycles`, `--cycles`, `dma.cycles` and `ops/cycles` are other names.
    word = re.escape(name)
    alone = rf"{word}(?<![\w-]{word})(?<!\w[./]{word})"
    return re.compile(rf"""{alone}["']?[ \t]*[=:][ \t]*({_LIKE_A_NUMBER})""")


def _last_matches(patterns: Mapping[str, re.Pattern[str]], log: Path) -> dict[str, str]:
    """Reads all of the log, and not just the part that is kept."""
    found = {}
    with log.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            plain = _COLOUR.sub("", line.rstrip("\n"))
            for name, pattern in patterns.items():
                if matches := pattern.findall(plain):
                    found[name] = matches[-1].strip()
    return found


def _number(text: str) -> float | None:
    if not _NUMBER.fullmatch(text) or not math.isfinite(value := float(digits := text.replace(",", ""))):
        return None
    return value if re.search("[.eE]", digits) or abs(value) >= 2**63 else int(digits)
