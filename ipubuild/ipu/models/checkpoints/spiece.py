"""Reads a SentencePiece model, which is all that transformers saves of SigLIP's tokenizer."""

import base64
import struct
from pathlib import Path
from typing import Any

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import read_file
from ipubuild.core.tables import Table
from ipubuild.ipu.models.checkpoints.protobuf import fields

# Numbers from sentencepiece_model.proto: the fields of a model, a piece, a trainer and a normalizer.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _BYTE_FALLBACK = 3, 35
_CHARACTER_MAP = 2
_UNIGRAM, _UNKNOWN = 1, 2
_FAULTS = (OSError, ValueError, LookupError, TypeError, struct.error)


def converted(file: Path, settings: Table) -> Table:
    """What its `tokenizer.json` would hold. `settings` is the `tokenizer_config.json`."""
    with prefixed(f"{file} is not a whole SentencePiece model", _FAULTS):
        model = fields(read_file(file))
        trainer, pieces = fields(model[_TRAINER][0]), [fields(piece) for piece in model[_PIECES]]
        words = [str(piece[_TEXT][0], "utf-8") for piece in pieces]
        scores = [struct.unpack("<f", piece[_SCORE][0])[0] for piece in pieces]
        unknown = [piece[_KIND] for piece in pieces].index([_UNKNOWN])
        mapped = base64.b64encode(b"".join(fields(model[_NORMALIZER][0])[_CHARACTER_MAP])).decode()
        end = words.index("</s>")
    if trainer[_ALGORITHM] not in ([], [_UNIGRAM]):
        raise BuildError(f"{file} is not a unigram model, as SigLIP's is; put a tokenizer.json beside it")
    text, ending = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}
    normalizers = [
        {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "},
        *([{"type": "Precompiled", "precompiled_charsmap": mapped}] if mapped else []),
        {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
        {"type": "Strip", "strip_left": True, "strip_right": True},
    ]
    document = {
        "version": "1.0",
        "added_tokens": _added_tokens(settings.table("added_tokens_decoder")),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
        "model": {
            "type": "Unigram",
            "unk_id": unknown,
            "vocab": list(zip(words, scores, strict=True)),
            "byte_fallback": any(trainer[_BYTE_FALLBACK]),
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text, ending],
            "pair": [text, ending, {"Sequence": {"id": "B", "type_id": 0}}, ending],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [end], "tokens": ["</s>"]}},
        },
    }
    return Table(document, str(file))


def _added_tokens(by_id: Table) -> list[dict[str, Any]]:
    with prefixed(f"{by_id.file}: added_tokens_decoder", ValueError):
        return [by_id.table(key).entries | {"id": int(key)} for key in sorted(by_id.entries, key=int)]
