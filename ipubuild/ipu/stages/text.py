"""The preparation of an ONNX model with `[text]` or `[generate]`, from the files that lie beside it."""

import json
import posixpath
from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import progress, warn
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.tables import read_json
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.checkpoints import hub, layout
from ipubuild.ipu.models.checkpoints.tokenizer import special_token
from ipubuild.ipu.models.inputs import pooling
from ipubuild.ipu.models.inputs.preparation import MASK, Generation, Tokenization, for_inputs, role_of
from ipubuild.ipu.models.inputs.texts import Tokenizer

_USUAL = {"pad": ("[PAD]", "<pad>"), "eos": ("<|endoftext|>", "</s>", "<eos>")}


@frozen
class Wanted:
    """The rule's `[text]` and `[generate]`."""

    tokenizer: str | None
    pooling: str | None
    normalize: bool
    truncate: bool
    context: int
    end_tokens: list[int] | None


def of_hub(
    model: str, commit: str, onnx: str, folders: dict[str, Path], wanted: Wanted, graph: Graph, rule: str
) -> dict[str, Any]:
    snapshot = hub.Snapshot(folders["cache"], model, commit, progress)
    homes = dict.fromkeys(posixpath.dirname(name) for name in (onnx, wanted.tokenizer or "", ""))
    for home in homes:
        for name in layout.TEXT_SETTINGS:
            snapshot.fetch_one_of(posixpath.join(home, name))
    tokenizer = snapshot.with_file(wanted.tokenizer) if wanted.tokenizer else None
    return of_files(tokenizer, [snapshot.folder / home for home in homes], wanted, graph, rule)


def of_files(
    tokenizer: Path | None, homes: list[Path], wanted: Wanted, graph: Graph, rule: str
) -> dict[str, Any]:
    """`homes` are the folders whose settings may name the special tokens."""
    content, found = None, _Special(homes)
    if tokenizer and wanted.tokenizer:
        layout.refuse_lfs_pointer(tokenizer, wanted.tokenizer, "the tokenizer")
        document = read_json(tokenizer, wanted.tokenizer)
        with prefixed(wanted.tokenizer, (BuildError, UnicodeEncodeError)):
            unlimited = document.entries | {"truncation": None, "padding": None}
            content = json.dumps(unlimited, ensure_ascii=False, separators=(",", ":")).encode()
            found = _Special(
                homes, Tokenizer(content, 0), document.table("padding").get("pad_token", str, None)
            )
    if wanted.context:
        ends = found.ends() if wanted.end_tokens is None else wanted.end_tokens
        if not ends and wanted.end_tokens is None:
            warn(
                "no file beside the model names its end token. Set generate.end_tokens, to [] if it has none."
            )
        return Generation(wanted.context, sorted({*ends}), content, wanted.truncate).as_json()
    assert content
    pad = found.pad()
    entries = Tokenization(
        content, None, None, pad or 0, wanted.pooling, wanted.normalize, wanted.truncate
    ).as_json()
    _check(entries, graph, rule, has_pad=pad is not None)
    return entries


def _check(entries: dict[str, Any], graph: Graph, rule: str, has_pad: bool) -> None:
    inputs, shapes = {node.name: node.shape for node in graph.given()}, graph.shapes()
    prepared = for_inputs(entries, inputs, rule)
    with prefixed(rule):
        outputs = graph.ending.shapes({name: shapes[value] for name, value in graph.results().items()})
        pooling.shapes(outputs, next(iter(inputs.values())), prepared)
    if MASK not in [role_of(name, inputs) for name in inputs]:
        if not has_pad:
            raise BuildError(
                f"{rule}: the model takes no attention mask, and its tokenizer has no token to pad with"
            )
        warn("the model takes no attention mask, so it sees the padding after each text.")


@frozen
class _Special:
    """Finds special tokens: by the model's settings, or else the tokenizer's, or else by usual names."""

    homes: list[Path]
    tokenizer: Tokenizer | None = None
    padding: str | None = None
    """The token that the tokenizer pads with."""

    def ends(self) -> list[int]:
        return self._configured("eos") or self._named("eos")[:1]

    def pad(self) -> int | None:
        return next(iter(self._configured("pad") or self._named("pad")), None)

    def _configured(self, kind: str) -> list[int]:
        tables = (
            layout.optional(home / name) for name in (layout.GENERATION, layout.CONFIG) for home in self.homes
        )
        found = (
            [each for each in table.several(f"{kind}_token_id", int, ()) if each >= 0] for table in tables
        )
        return next(filter(None, found), [])

    def _named(self, kind: str) -> list[int]:
        if not self.tokenizer:
            return []
        names = [special_token(home, kind) for home in self.homes]
        names += [self.padding if kind == "pad" else None, *_USUAL[kind]]
        return [found for name in names if name and (found := self.tokenizer.id_of(name)) is not None]
