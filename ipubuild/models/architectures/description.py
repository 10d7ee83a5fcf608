"""Reads a checkpoint's configuration files, keeping only what affects the package."""

import os
from pathlib import Path
from typing import Any

from attrs import asdict, frozen

from ipubuild.errors import BuildError
from ipubuild.models.architectures import config
from ipubuild.models.checkpoints import layout
from ipubuild.models.inputs import preparation
from ipubuild.models.inputs.preparation import Preparation
from ipubuild.models.table import Table, read_json

_ARCHITECTURES = {"siglip": "siglip", "siglip_vision_model": "siglip", "vit": "vit"}
_SUPPORTED = (
    "use a SigLIP or fixed-resolution SigLIP 2 vision tower, a ViT classifier, or a graph of your own"
)
_BILINEAR, _BICUBIC = 2, 3


@frozen
class Description:
    architecture: str
    sizes: dict[str, Any]
    """The fields of `VisionConfig`, with defaults filled in."""
    preparation: Preparation


def describe(folder: Path) -> Description:
    table = _read(folder / layout.CONFIG)
    model_type = table.require("model_type", str)
    if model_type not in _ARCHITECTURES:
        note = " (NaFlex, of variable resolution)" if model_type.startswith("siglip2") else ""
        raise table.fault("model_type", f"{model_type!r}{note} is not supported; {_SUPPORTED}")
    architecture = _ARCHITECTURES[model_type]
    for name in table.several("architectures", str, ()):
        if (
            name.startswith("ViT" if architecture == "vit" else "SiglipFor")
            and name != "ViTForImageClassification"
        ):
            raise table.fault("architectures", f"names {name}, which is not supported; {_SUPPORTED}")
    if architecture == "vit":
        labels = len(table.table("id2label").entries)
        table = Table(table.entries | ({"num_labels": labels} if labels else {}), table.file)
        sizes = config.parse(table, config.VIT)
    else:
        sizes = config.parse(table.table("vision_config") if model_type == "siglip" else table, config.SIGLIP)
    resample = _BILINEAR if architecture == "vit" else _BICUBIC
    return Description(architecture, asdict(sizes), _preparation(_processor(folder), sizes, resample))


def _processor(folder: Path) -> Table:
    if os.path.lexists(folder / layout.PREPROCESSOR):
        return _read(folder / layout.PREPROCESSOR)
    if os.path.lexists(folder / layout.PROCESSOR):
        return _read(folder / layout.PROCESSOR).table("image_processor")
    return Table({}, layout.PREPROCESSOR)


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


def _read(file: Path) -> Table:
    if not file.exists():
        raise BuildError(f"{file} is missing; copy it from the checkpoint that the weights came from")
    return read_json(file, str(file))
