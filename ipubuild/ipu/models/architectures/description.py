"""Reads a checkpoint's configuration files, keeping only what affects the package."""

from pathlib import Path
from typing import Any

from attrs import asdict, evolve, frozen

from ipubuild.core.errors import prefixed
from ipubuild.core.tables import Table
from ipubuild.ipu.models.architectures import config
from ipubuild.ipu.models.checkpoints import layout, tokenizer
from ipubuild.ipu.models.inputs import preparation, texts
from ipubuild.ipu.models.inputs.preparation import Preparation, Tokenization

# By `model_type` and part.
_ARCHITECTURES = {
    "siglip": {"vision": "siglip", "text": "siglip_text"},
    "siglip_vision_model": {"vision": "siglip"},
    "siglip_text_model": {"text": "siglip_text"},
    "vit": {"vision": "vit"},
}
_SUPPORTED = (
    "use a SigLIP, a fixed-resolution SigLIP 2 or a ViT. For any other model, "
    'name its ONNX export in the rule, as onnx = "model.onnx": see docs/onnx.md'
)
_BILINEAR, _BICUBIC = 2, 3


@frozen
class Description:
    architecture: str
    sizes: dict[str, Any]
    """The arguments of the architecture's graph function, with defaults filled in."""
    preparation: Preparation | Tokenization


def architecture(folder: Path, part: str) -> str:
    """Which graph to build. It reads `config.json` alone, and refuses a model that is not supported."""
    table = layout.required(folder / layout.CONFIG)
    model_type = table.require("model_type", str)
    if model_type not in _ARCHITECTURES:
        note = " (NaFlex, of variable resolution)" if model_type.startswith("siglip2") else ""
        raise table.fault("model_type", f"{model_type!r}{note} is not supported; {_SUPPORTED}")
    if part not in (parts := _ARCHITECTURES[model_type]):
        raise table.fault("model_type", f'{model_type!r} has no {part} tower; set part = "{min(parts)}"')
    names = table.several("architectures", str, ())
    for name in names:
        if name.startswith(("ViTFor", "SiglipFor")) and name != "ViTForImageClassification":
            raise table.fault("architectures", f"names {name}, which is not supported; {_SUPPORTED}")
    return "vit_headless" if model_type == "vit" and "ViTModel" in names else parts[part]


def describe(folder: Path, part: str = "vision") -> Description:
    name, table = architecture(folder, part), layout.required(folder / layout.CONFIG)
    if table.entries["model_type"] == "siglip":
        table = table.table(f"{part}_config")
    if name == "siglip_text":
        width = table.get("hidden_size", int, config.SIGLIP_TEXT.hidden_size)
        text = config.parse(table, evolve(config.SIGLIP_TEXT, projection_size=width))
        content = tokenizer.read(folder, text.max_position_embeddings)
        with prefixed(str(folder)):
            texts.Tokenizer(content, text.max_position_embeddings)
        return Description(name, asdict(text), Tokenization(content))
    if name == "siglip":
        sizes = config.parse(table, config.SIGLIP)
        return Description(name, asdict(sizes), _preparation(_processor(folder), sizes, _BICUBIC))
    labels = len(table.table("id2label").entries)
    table = Table(table.entries | ({"num_labels": labels} if labels else {}), table.file)
    sizes = config.parse(table, config.VIT)
    pooler = _pooler(table, sizes.hidden_size) if name == "vit_headless" else {}
    return Description(name, asdict(sizes) | pooler, _preparation(_processor(folder), sizes, _BILINEAR))


def nested_processor(folder: Path) -> Table | None:
    """The image processor in `processor_config.json`. As in transformers, it outranks the other file."""
    table = layout.optional(folder / layout.PROCESSOR)
    return None if table.entries.get("image_processor") is None else table.table("image_processor")


def _processor(folder: Path) -> Table:
    return nested_processor(folder) or layout.optional(folder / layout.PREPROCESSOR)


def _pooler(table: Table, width: int) -> dict[str, int]:
    if (activation := table.get("pooler_act", str, "tanh")) != "tanh":
        raise table.fault("pooler_act", f"is {activation!r}; only 'tanh' is supported")
    return {"pooler_output_size": table.within("pooler_output_size", width, 1, config.MAX_SIZE)}


def _preparation(table: Table, sizes: config.VisionConfig, resample: int) -> Preparation:
    resized, keep_aspect = _side(table, "size", sizes.image_size)
    size = resized
    if table.get("do_center_crop", bool, False):
        size, _ = _side(table, "crop_size", resized)
    if not table.get("do_resize", bool, True):
        resized = 0
        size = size if table.get("do_center_crop", bool, False) else sizes.image_size
    if size // sizes.patch_size != sizes.image_size // sizes.patch_size:
        raise table.fault(
            "size", f"makes images of {size}, and the model takes {sizes.image_size}; correct it"
        )
    normalise = table.get("do_normalize", bool, True)
    fields = {
        "size": size,
        "patch": sizes.patch_size,
        "channels": sizes.num_channels,
        "resize": resized,
        "keep_aspect": keep_aspect,
        "resample": table.get("resample", int, resample),
        "rescale": table.get("rescale_factor", float, 1 / 255) if table.get("do_rescale", bool, True) else 1,
        "mean": table.several("image_mean", float, [0.5]) if normalise else 0,
        "deviation": table.several("image_std", float, [0.5]) if normalise else 1,
    }
    return preparation.parse(Table(fields, table.file, table.path))


def _side(table: Table, key: str, default: int) -> tuple[int, bool]:
    """A square's side, and whether it is given as the shortest edge."""
    if not isinstance(table.entries.get(key), dict):
        sides = table.several(key, int, [default])
    elif edge := table.table(key).get("shortest_edge", int, None):
        return edge, True
    else:
        sides = [table.table(key).require(side, int) for side in ("height", "width")]
    if len(set(sides)) != 1:
        raise table.fault(key, "is not square; only square images are supported")
    return sides[0], False
