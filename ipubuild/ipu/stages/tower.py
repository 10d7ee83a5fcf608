"""The describe and graph stages of a checkpoint. They read no weights, so planning starts at once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import warn
from ipubuild.ipu.compiler.feasibility import Settings, require_room
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.architectures import description, siglip, vit
from ipubuild.ipu.models.checkpoints import checkpoint, layout
from ipubuild.ipu.stages import graph

_BUILDERS: dict[str, Callable[..., Graph]] = {
    "siglip": siglip.graph,
    "siglip_text": siglip.text,
    "vit": vit.graph,
    "vit_headless": vit.headless,
}


@frozen
class Tower:
    """`room` holds nothing. A stage that reads it waits for the check that the model may fit."""

    architecture: str
    sizes: dict[str, Any]
    preparation: dict[str, Any]
    shapes: graph.Shapes
    room: None = None


def describe(
    folder: Path,
    part: str = "vision",
    headers: Any = None,
    batch: int = 1,
    rule: str = "",
    settings: Settings | None = None,
) -> Tower:
    """`headers` keys what it reads of the tensors' files. The last three only refuse what cannot fit."""
    if layout.ADAPTER not in layout.require_tensors(folder) and (folder / layout.ADAPTER).exists():
        warn(f"the checkpoint's {layout.ADAPTER} is not used. Merge the adapter into the weights.")
    described = description.describe(folder, part)
    require_room(outline(described, batch, rule), settings)
    return with_shapes(described, folder, part)


def with_shapes(described: description.Description, folder: Path, part: str) -> Tower:
    shapes = {name: tensor.shape for name, tensor in checkpoint.weights(folder, part).items()}
    preparation = described.preparation.as_json() | (checkpoint.logits(folder) if part == "text" else {})
    return Tower(described.architecture, described.sizes, preparation, shapes)


def build(
    architecture: str,
    sizes: dict[str, Any],
    batch: int,
    shapes: graph.Shapes,
    rule: str,
    settings: Settings | None = None,
) -> Graph:
    config = sizes | {"batch": batch}
    if architecture == "vit_headless" and vit.POOLER + ".weight" not in shapes:
        config["pooler_output_size"] = 0  # The config does not say whether there is a pooler.
    built = graph.build(_BUILDERS[architecture], config, shapes, rule, settings)
    if unused := shapes.keys() - {tensor.name for tensor in built.tensors()}:
        is_adapter = any("lora_" in name for name in unused)
        advice = "Merge the LoRA into the weights" if is_adapter else "Check that they belong together"
        warn(
            f"the config leaves {len(unused)} of the tower's tensors unused, such as {min(unused)}. {advice}."
        )
    return built


def outline_of_folder(folder: Path, part: str, batch: int, rule: str) -> Graph:
    return outline(description.describe(folder, part), batch, rule)


def outline(described: description.Description, batch: int, rule: str) -> Graph:
    """The graph as far as the configuration tells, which leaves out a pooler that only the tensors reveal."""
    config = described.sizes | {"batch": batch}
    if described.architecture == "vit_headless":
        config["pooler_output_size"] = 0
    return graph.build(_BUILDERS[described.architecture], config, None, rule)
