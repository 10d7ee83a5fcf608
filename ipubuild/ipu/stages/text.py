"""The preparation of an ONNX model with `[text]` or `[generate]`, from the files that lie beside it."""

import json
import posixpath
from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import progress, warn
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.tables import read_json
from ipubuild.ipu.compiler.graph.ir import Graph, Shape
from ipubuild.ipu.models.checkpoints import hub, layout
from ipubuild.ipu.models.checkpoints.tokenizer import special_token
from ipubuild.ipu.models.inputs import pooling
from ipubuild.ipu.models.inputs.preparation import (
    MASK,
    POSITIONS,
    Generation,
    Tokenization,
    for_inputs,
    role_of,
)
from ipubuild.ipu.models.inputs.texts import Tokenizer
from ipubuild.ipu.package.decoding import LOGITS

_USUAL = {"pad": ("[PAD]", "<pad>"), "eos": ("<|endoftext|>", "</s>", "<eos>")}


@frozen
class Wanted:
    """The rule's `[text]` and `[generate]`."""

    tokenizer: str | None
    pooling: str | None
    normalize: bool
    truncate: bool
    unmasked: bool
    first_position: int | None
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
        with prefixed(rule):
            return Generation(wanted.context, _ends(found, wanted, graph), content, wanted.truncate).as_json()
    assert content
    pad = found.pad()
    settings = wanted.first_position or 0, wanted.pooling, wanted.normalize, wanted.truncate
    prepared = Tokenization(content, None, None, pad or 0, *settings)
    for_inputs(prepared.as_json(), {node.name: node.shape for node in graph.given()}, rule)
    with prefixed(rule):
        _check_outputs(prepared, graph)
        _check_inputs(wanted, graph, pad)
    return prepared.as_json()


def _ends(found: "_Special", wanted: Wanted, graph: Graph) -> list[int]:
    if wanted.end_tokens is None:
        if not (ends := found.ends()):
            warn(
                "no file beside the model names its end token. Set generate.end_tokens, to [] if it has none."
            )
        return sorted({*ends})
    size = _outputs(graph)[LOGITS][-1]
    if outside := [each for each in wanted.end_tokens if not 0 <= each < size]:
        raise BuildError(
            f"generate.end_tokens has {outside[0]}, and the model's ids are from 0 to {size - 1:,}"
        )
    return sorted({*wanted.end_tokens})


def _outputs(graph: Graph) -> dict[str, Shape]:
    shapes = graph.shapes()
    return graph.ending.shapes({name: shapes[value] for name, value in graph.results().items()})


def _check_outputs(prepared: Tokenization, graph: Graph) -> None:
    taken = graph.given()[0].shape
    for name, shape in pooling.shapes(_outputs(graph), taken, prepared).items():
        if prepared.normalize and (len(shape) < 2 or shape[-1] == 1):
            raise BuildError(f"text.normalize needs vectors, and {name} is {list(shape)}")


def _check_inputs(wanted: Wanted, graph: Graph, pad: int | None) -> None:
    roles = [role_of(node.name, graph.given()) for node in graph.given()]
    if POSITIONS in roles and pad == 1 and wanted.first_position is None:
        raise BuildError(
            "the model takes positions and pads with the id 1, as RoBERTa does, which counts them from 2. "
            "Set text.first_position to 2, or to 0"
        )
    if MASK in roles:
        return
    if pad is None:
        raise BuildError("the model takes no attention mask, and its tokenizer has no token to pad with")
    attentions = [node.attributes for node in graph.applications() if node.op == "attention"]
    if wanted.unmasked or (attentions and all(each["causal"] or each["masks"] for each in attentions)):
        return
    if attentions:
        raise BuildError(
            "the model takes no attention mask, so padding would change its results. Export it with one or, "
            "if it was trained on padded texts, set text.unmasked = true"
        )
    warn("the model takes no attention mask, so it sees the padding. If it should, set text.unmasked = true.")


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
