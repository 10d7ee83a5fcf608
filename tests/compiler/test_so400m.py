"""Plans for SigLIP So400m at its real sizes, with no weights."""

from compiling import planned

from ipubuild.ipu.compiler import fit
from ipubuild.ipu.compiler.backend.placement import Placement
from ipubuild.ipu.compiler.capacity import Shortage
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.compiler.plan.recipe import Recipe, parse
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
    result = planned(so400m(1), 1472, "fp8", recipe)
    assert {path: result.decisions[path].value for path, _ in parse(recipe).entries} == dict(
        parse(recipe).entries
    )


def test_batch_3_just_misses_and_the_first_leaner_plan_fits():
    def replan(recipe):
        return planned(so400m(3), 1472, "fp8", recipe.as_json(), drop_stale=True)

    def placed(recipe):
        return place(expand(replan(recipe).mid).low, 2)

    assert isinstance(placed(fit.next_recipe(replan, [(Recipe(), placed(Recipe()))], True)), Placement)


def test_resident_weights_are_the_first_to_go():
    def replan(recipe):
        return planned(so400m(1), 1472, "fp8", recipe.as_json(), drop_stale=True)

    recipe = fit.next_recipe(replan, [(Recipe(), Shortage("values", "", 0, 500_001, 500_000, ""))], True)
    assert {(path[-1] if path[0] == "plans" else path[0], value) for path, value in recipe.entries} == {
        ("resident", False),
        ("hoisted", False),
    }
