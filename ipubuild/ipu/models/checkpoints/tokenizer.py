"""Makes one self-contained `tokenizer.json` from a checkpoint's tokenizer files."""

import json
import string
from pathlib import Path
from typing import Any

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.tables import Table
from ipubuild.ipu.models.checkpoints import layout, spiece

_PUNCTUATION = "[" + "".join(f"\\x{ord(mark):02x}" for mark in string.punctuation) + "]"
# SigLIP's tokenizer.json keeps the marks / < and >, and has no final sigma, as Python's lower case has.
_SIGLIP = {r"(?<=\p{L})Σ(?!\p{L})": "ς", _PUNCTUATION: ""}


def read(folder: Path, length: int) -> bytes:
    """The tokenizer, set to pad and cut every text to `length` tokens."""
    settings = layout.optional(folder / layout.TOKENIZER_CONFIG)
    file, pieces = folder / layout.TOKENIZER, folder / layout.SENTENCEPIECE
    is_converted = _is_siglip(settings) and not file.exists() and pieces.exists()
    table = spiece.converted(pieces, settings) if is_converted else layout.required(file)
    cutting = {"max_length": length, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": length}, "pad_to_multiple_of": None, "pad_type_id": 0}
    document = table.entries | {
        "normalizer": {"type": "Sequence", "normalizers": _normalizers(table, settings)},
        "truncation": cutting | {"direction": _side(settings, "truncation_side")},
        "padding": padding | {"direction": _side(settings, "padding_side")} | _pad(table, folder),
    }
    with prefixed(table.file, UnicodeEncodeError):
        return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()


def special_token(folder: Path, kind: str) -> str | None:
    """The one that the files beside `tokenizer.json` name. `kind` is such as "pad"."""
    key = f"{kind}_token"
    for name in layout.TOKENIZER_CONFIG, layout.SPECIAL_TOKENS:
        table = layout.optional(folder / name)
        if isinstance(table.entries.get(key), dict):
            return table.table(key).require("content", str)
        if token := table.get(key, str, None):
            return token
    return None


def _pad(table: Table, folder: Path) -> dict[str, Any]:
    token = special_token(folder, "pad") or table.table("padding").get("pad_token", str, None)
    if token is None:
        raise BuildError(
            f"{folder / layout.TOKENIZER_CONFIG} names no pad_token; "
            "copy it from the checkpoint that the weights came from"
        )
    for added in table.several("added_tokens", dict, ()):
        if added.get("content") == token:
            return {"pad_token": token, "pad_id": added.get("id")}
    raise table.fault(
        "added_tokens", f"lacks the pad token {token!r}; use tokenizer files that belong together"
    )


def _normalizers(table: Table, settings: Table) -> list[dict[str, Any]]:
    """The file's own, after what transformers' tokenizer classes do in Python."""
    replaced = _SIGLIP if _is_siglip(settings) else {}
    steps = [{"type": "Replace", "pattern": {"Regex": old}, "content": new} for old, new in replaced.items()]
    if settings.get("do_lower_case", bool, _is_siglip(settings)):
        steps.append({"type": "Lowercase"})
    own = table.table("normalizer").entries
    return [*steps, own] if own else steps


def _is_siglip(settings: Table) -> bool:
    return settings.get("tokenizer_class", str, "") == "SiglipTokenizer"


def _side(settings: Table, key: str) -> str:
    if (side := settings.get(key, str, "right")) not in ("left", "right"):
        raise settings.fault(key, f"is {side!r}; it must be 'left' or 'right'")
    return side.title()
