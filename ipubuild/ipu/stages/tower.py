"""The graph stage of a checkpoint, whose configuration picks the builder."""

from collections.abc import Callable
from typing import Any

from ipubuild.core.declare.results import warn
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.architectures import siglip, vit
from ipubuild.ipu.stages import graph

_BUILDERS: dict[str, Callable[..., Graph]] = {
    "siglip": siglip.graph,
    "siglip_text": siglip.text,
    "vit": vit.graph,
    "vit_headless": vit.headless,
}


def build(architecture: str, sizes: dict[str, Any], batch: int, shapes: graph.Shapes, rule: str) -> Graph:
    config = sizes | {"batch": batch}
    if architecture == "vit_headless" and vit.POOLER + ".weight" not in shapes:
        config["pooler_output_size"] = 0  # The config does not say whether there is a pooler.
    built = graph.build(_BUILDERS[architecture], config, shapes, rule)
    if unused := shapes.keys() - {tensor.name for tensor in built.tensors()}:
        is_adapter = any("lora_" in name for name in unused)
        advice = "Merge the LoRA into the weights" if is_adapter else "Check that they belong together"
        warn(
            f"the config leaves {len(unused)} of the tower's tensors unused, such as {min(unused)}. {advice}."
        )
    return built
