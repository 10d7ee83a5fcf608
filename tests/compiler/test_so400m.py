"""Plans for SigLIP So400m at its real sizes, with no weights."""

from compiling import planned

from ipubuild.ipu.compiler import fit
from ipubuild.ipu.compiler.backend.placement import Placement
from ipubuild.ipu.compiler.graph.inputs import scaled
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.compiler.plan.recipe import Machine, parse
from ipubuild.ipu.models.architectures import siglip
from ipubuild.ipu.stages.place import place

SIZES = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}


def so400m(batch):
    return siglip.graph(batch, image_size=384, patch_size=14, **SIZES)


def test_the_first_releases_recipe_keeps_every_choice():
    recipe = {
        "cast_before_copies": ["encoder.qkv:left/cast", "encoder.up:left/cast"],
        "open_boundaries": ["head.query", "head.up"],
        "packing": {f"{name}:left": {"rows": 0} for name in ("encoder.qkv", "head.kv", "stem.patch")},
        "plans": {"stem.patch.add": {"grid": [729, 2]}},
    }
    assert planned(so400m(1), 1472, "fp8", recipe).recipe == parse(recipe)


def test_batch_3_just_misses_and_the_first_leaner_plan_fits():
    def placed(recipe):
        return place(expand(planned(graph, 1472, "fp8", recipe).mid).low, 2)

    graph = so400m(3)
    scales = dict.fromkeys(scaled(graph), -4)
    recipe = next(fit.recipes(graph, Machine("fp8", 1472), scales, planned(graph, 1472, "fp8"), placed({})))
    assert isinstance(placed(recipe.as_json()), Placement)
