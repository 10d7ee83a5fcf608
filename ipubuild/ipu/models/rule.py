"""Parses a model target's rule. Every no-op build runs this, so it needs only the standard library."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.core import observed
from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.files import expand_home
from ipubuild.core.tables import Table

MAX_TILES = 1472
MAX_BATCH = 1024
MAX_DIMENSION = 2**24
MAX_CONTEXT = 2**17
MAX_SEED = 2**63 - 1
BUILT_IN_GRAPHS = {
    name: f"ipubuild.ipu.models.architectures.{name}:graph" for name in ("mlp", "operators", "siglip", "vit")
}
POOLINGS = ("mean", "first")
_MIN_COSINE = {"fp8": 0.99, "fp16": 0.9999}
_NOT_FOR_DECODERS = ("pooling", "normalize", "unmasked", "first_position")
_PARTS = ("vision", "text")
_SHARED_KEYS = ("precision", "batch", "tiles", "revision", "calibrate", "validate")
_KEYS = {  # By kind of model. A rule is of the first kind that it names.
    "onnx": ("onnx", "model", "shapes", "image", "outputs", "text", "generate"),
    "model": ("model", "part"),
    "graph": ("graph", "config", "seed", "weights", "image"),
}
_OWN_KEYS = [key for keys in _KEYS.values() for key in keys]


class HubModel(NamedTuple):
    id: str
    revision: str


class GraphModel(NamedTuple):
    function: str
    config: dict[str, Any]
    weights: HubModel | Path | int
    """A checkpoint, or a seed."""
    image: dict[str, Any]


class OnnxModel(NamedTuple):
    home: HubModel | Path
    file: str
    sizes: dict[str, int]
    image: dict[str, Any]
    outputs: list[str]
    """Those to keep, or none for all."""
    text: dict[str, Any]
    """`[text]` and `[generate]` with all their keys, or nothing if the rule has neither."""

    @property
    def context(self) -> int:
        return int(self.text.get("context", 0))


class Rule(NamedTuple):
    name: str
    root: Path
    model: HubModel | Path | GraphModel | OnnxModel
    part: str
    """Which tower of a checkpoint to build."""
    precision: str
    batch: int
    tiles: int
    calibration_inputs: list[str] | None
    validation_inputs: list[str] | None
    expected_outputs: list[str] | None
    limits: dict[str, float | None]
    """The fields of the reference's `Limits`."""

    def beside(self, suffix: str) -> str:
        """One of the target's files, relative to the project."""
        return f"rules/{self.name}.{suffix}"

    def settings(self) -> dict[str, Any]:
        """The fields of the compiler's `Settings`."""
        return {"precision": self.precision, "tiles": self.tiles, "smaller": self.smaller()}

    def smaller(self) -> str:
        """Says how to make the model's activations smaller, if there is a way."""
        if isinstance(self.model, OnnxModel) and self.model.context:
            return f"a smaller generate.context (now {self.model.context})"
        if isinstance(self.model, OnnxModel):
            sizes = ", ".join(f"{name} = {size}" for name, size in self.model.sizes.items() if size > 1)
            return f"smaller [shapes] (now {sizes})" if sizes else "an export with smaller inputs"
        if self.batch > 1:
            return "a smaller batch"
        return (
            "smaller inputs in [config]" if isinstance(self.model, GraphModel) and self.model.config else ""
        )


def parse(name: str, entries: dict[str, Any], root: Path) -> Rule:
    table = Table(entries, f"rules/{name}.toml").only(*_SHARED_KEYS, *_OWN_KEYS)
    source = _model(table, root)
    precision = table.require("precision", str).strip().lower()
    if precision not in _MIN_COSINE:
        raise table.fault("precision", f"is {precision!r}; it must be 'fp8' or 'fp16'")
    part = _choice(table, "part", _PARTS) or "vision"
    validate = table.table("validate").only(
        "inputs", "expected", "metric", "min_agreement", "min_cosine", "max_relative_error", "max_error"
    )
    if "generate" in entries and "expected" in validate.entries:
        raise validate.fault(
            "expected", "cannot be used with [generate]; a decoder is compared with its file"
        )
    return Rule(
        name,
        root,
        source,
        part,
        precision,
        table.within("batch", 1, 1, MAX_BATCH),
        table.within("tiles", MAX_TILES, 1, MAX_TILES),
        _files(table.table("calibrate").only("inputs"), "inputs"),
        _files(validate, "inputs"),
        _files(validate, "expected"),
        _limits(validate, precision),
    )


def _limits(validate: Table, precision: str) -> dict[str, float | None]:
    min_cosine = validate.get("min_cosine", float, _MIN_COSINE[precision])
    if not 0 < min_cosine <= 1:
        raise validate.fault("min_cosine", "must be above 0 and at most 1")
    for key in "max_relative_error", "max_error":
        if not 0 <= validate.get(key, float, 0.0) < math.inf:
            raise validate.fault(key, "must be a finite number, 0 or more")
    at_that_angle = math.sqrt(2 * (1 - min_cosine))  # The relative error of a row of the right length.
    relative = validate.get("max_relative_error", float, 1.1 * at_that_angle)
    # A cosine speaks for a whole row, within which FP8's error is uneven.
    token = validate.get("max_relative_error", float, 3 * relative)
    limits = {
        "min_cosine": min_cosine,
        "max_relative_error": relative,
        "max_token_error": token,
        "max_error": validate.get("max_error", float, None),
    }
    if _choice(validate, "metric", ("cosine", "top1")) != "top1":
        if "min_agreement" in validate.entries:
            raise validate.fault("min_agreement", 'needs metric = "top1"')
        return limits
    if not 0 < (agreement := validate.get("min_agreement", float, 1.0)) <= 1:
        raise validate.fault("min_agreement", "must be above 0 and at most 1")
    stated = {key: validate.get(key, float, None) for key in limits}
    return stated | {"max_token_error": stated["max_relative_error"], "min_agreement": agreement}


def _choice(table: Table, key: str, choices: tuple[str, ...]) -> str | None:
    if key not in table.entries:
        return None
    if (chosen := table.require(key, str).strip().lower()) not in choices:
        raise table.fault(key, f"is {chosen!r}; it must be {' or '.join(map(repr, choices))}")
    return chosen


def _model(table: Table, root: Path) -> HubModel | Path | GraphModel | OnnxModel:
    kind = next((kind for kind in _KEYS if kind in table.entries), None)
    if kind is None:
        raise BuildError(f"{table.file}: it needs a model, a graph, an onnx file or [stage.NAME] tables")
    for key in _OWN_KEYS:
        if key in table.entries and key not in _KEYS[kind]:
            raise table.fault(key, f"cannot be used with {kind}; remove one of them")
    if kind == "onnx":
        return _onnx(table, root)
    return _graph(table, root) if kind == "graph" else _checkpoint(table, "model", root)


def _onnx(table: Table, root: Path) -> OnnxModel:
    if "batch" in table.entries:
        raise table.fault("batch", "cannot be used with onnx; give the file's own dimension in [shapes]")
    if "revision" in table.entries and "model" not in table.entries:
        raise table.fault("revision", "cannot be used with onnx, unless model names a hub id")
    home = _checkpoint(table, "model", root) if "model" in table.entries else root
    file = _file(table, "onnx", "model" in table.entries)
    shapes = table.table("shapes")
    sizes = {key: shapes.within(key, 0, 0, MAX_DIMENSION) for key in shapes.entries}
    outputs = list(dict.fromkeys(table.several("outputs", str, [])))
    if "outputs" in table.entries and not outputs:
        raise table.fault("outputs", "must name at least one output")
    return OnnxModel(home, file, sizes, _plain(table, "image"), outputs, _text(table))


def _file(table: Table, key: str, is_confined: bool) -> str:
    file = expand_home(table.require(key, str).strip(), table.where(key))
    if not file.name or (is_confined and (file.is_absolute() or ".." in file.parts)):
        raise table.fault(key, "must name a file, and with model, one inside that repository or folder")
    return str(file)


def _text(rule: Table) -> dict[str, Any]:
    if not (tables := [name for name in ("generate", "text") if name in rule.entries]):
        return {}
    text = rule.table("text").only("tokenizer", "truncate", *_NOT_FOR_DECODERS)
    generate, is_decoder = rule.table("generate").only("context", "end_tokens"), "generate" in tables
    barred = [(rule, "shapes"), (rule, "outputs"), *((text, key) for key in _NOT_FOR_DECODERS)] * is_decoder
    for table, key in (rule, "image"), *barred:
        if key in table.entries:
            raise table.fault(key, f"cannot be used with [{tables[0]}]; remove one of them")
    ends = generate.several("end_tokens", int, ()) if "end_tokens" in generate.entries else None
    return {
        "tokenizer": _file(text, "tokenizer", "model" in rule.entries) if "text" in tables else None,
        "pooling": _choice(text, "pooling", POOLINGS),
        "normalize": text.get("normalize", bool, False),
        "truncate": text.get("truncate", bool, False),
        "unmasked": text.get("unmasked", bool, False),
        "first_position": text.within("first_position", 0, 0, MAX_DIMENSION)
        if "first_position" in text.entries
        else None,
        "context": generate.within("context", generate.require("context", int), 2, MAX_CONTEXT)
        if is_decoder
        else 0,
        "end_tokens": ends,
    }


def _checkpoint(table: Table, key: str, root: Path) -> HubModel | Path:
    """A folder that exists comes before a hub id of the same name."""
    model = table.require(key, str).strip()
    revision = table.get("revision", str, "main").strip()
    folder = root / expand_home(model, f"{table.file}: {key}")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII) and not observed.exists(folder):
        return HubModel(model, revision)
    return folder


def _graph(table: Table, root: Path) -> GraphModel:
    function = table.require("graph", str).strip()
    function = BUILT_IN_GRAPHS.get(function.lower(), function)
    module, _, attribute = function.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), attribute)):
        hint = suggestion(function, BUILT_IN_GRAPHS)
        raise table.fault("graph", f"must be 'module:function' or a built-in graph. {hint}")
    is_seeded = "weights" not in table.entries
    if not is_seeded and "seed" in table.entries:
        raise table.fault("seed", "cannot be used with weights; remove one of them")
    if is_seeded and "revision" in table.entries:
        raise table.fault("revision", "cannot be used with graph, unless weights names a hub id")
    weights = table.within("seed", 0, 0, MAX_SEED) if is_seeded else _checkpoint(table, "weights", root)
    config = _plain(table, "config")
    if "batch" in table.entries:
        config["batch"] = table.entries["batch"]
    return GraphModel(function, config, weights, _plain(table, "image"))


def _plain(table: Table, key: str) -> dict[str, Any]:
    entries = dict(table.table(key).entries)
    try:
        json.dumps(entries, allow_nan=False)
    except (TypeError, ValueError):
        raise table.fault(key, "cannot hold dates, times, nan or inf") from None
    return entries


def _files(table: Table, key: str) -> list[str] | None:
    if table.entries.get(key) == []:
        raise table.fault(key, "is empty; name some files, or remove it to use the defaults")
    return table.several(key, str, ()) or None
