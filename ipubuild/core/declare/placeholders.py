"""The `{name}` that stands for a value in a stage's settings."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ipubuild.core.errors import BuildError

# `${name}` is the shell's.
PLACEHOLDER = re.compile(r"\{\{(?P<escaped>[\w-]+)\}\}|(?<!\$)\{(?P<name>[\w-]+)\}")
_LIKENESS = 0.75  # That of `stme` to `stem`.


def filled(setting: Any, values: Mapping[str, str]) -> Any:
    """Replaces each `{name}` with its value, and `{{name}}` with `{name}`. Other braces stay as they are."""

    def replacement(found: re.Match[str]) -> str:
        if found["escaped"]:
            return found[0][1:-1] if _nearest(found["escaped"], values) else found[0]
        return values.get(found["name"], found[0])

    if isinstance(setting, list):
        return [filled(item, values) for item in setting]
    if isinstance(setting, dict):
        return {name: filled(item, values) for name, item in setting.items()}
    return PLACEHOLDER.sub(replacement, setting) if values and isinstance(setting, str) else setting


def escaped(text: str, names: Collection[str]) -> str:
    """Returns what `filled` turns into this text."""
    return PLACEHOLDER.sub(
        lambda found: f"{{{found[0]}}}" if found["name"] and _nearest(found["name"], names) else found[0],
        text,
    )


def mentioned(setting: Any) -> Iterator[str]:
    if isinstance(setting, str):
        yield from (found["name"] for found in PLACEHOLDER.finditer(setting) if found["name"])
    elif isinstance(setting, list | tuple | Mapping):
        for item in setting.values() if isinstance(setting, Mapping) else setting:
            yield from mentioned(item)


def refuse_misspelt(setting: Any, names: Collection[str], where: str) -> None:
    for word in mentioned(setting) if names else ():
        if (meant := _nearest(word, names)) and meant != word:
            raise BuildError(
                f"{where} has {{{word}}}, which stands for nothing. Did you mean {{{meant}}}? "
                f"For the text itself, write {{{{{word}}}}}."
            )


def _nearest(word: str, names: Collection[str]) -> str | None:
    if word in names:
        return word
    import difflib

    plain = {name.lower(): name for name in names}
    close = [each for each in plain if sorted(each) == sorted(word.lower())]
    close += difflib.get_close_matches(word.lower(), plain, 1, _LIKENESS)
    return plain[close[0]] if close else None
