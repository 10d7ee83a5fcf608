"""What builds, searches and `sites:T` do about a model that is short of room."""

import json
import re

import onnx
import pytest
from compiling import planned
from onnx_models import model

from ipubuild.graph import GraphBuilder
from ipubuild.ipu.compiler import fit
from ipubuild.ipu.compiler.capacity import Shortage
from ipubuild.ipu.compiler.feasibility import Settings
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.plan.recipe import Recipe
from ipubuild.ipu.compiler.search.advice import advice
from ipubuild.ipu.models.architectures import mlp

NET = """
    from ipubuild.graph import GraphBuilder

    def graph(rows):
        b = GraphBuilder()
        x = b.broadcast("wide", b.input("x", (1, 512)), (rows, 512))
        return b.finish(b.gemm("product", x, b.parameter("weight", (64, 512))))
"""
FRAGMENTED = """
    from ipubuild.graph import GraphBuilder

    def interleaved(layers):
        b = GraphBuilder()
        x = b.input("x", (512, 256))
        for i in range(layers):
            x = b.transpose(f"t{i}", b.reshape(f"r{i}", x, (8, 64, 256)), (1, 0, 2))
            x = b.gemm(f"m{i}", b.reshape(f"s{i}", x, (512, 256)), b.parameter(f"w{i}", (256, 256)))
        return b.finish(x)

    def shifted():
        b = GraphBuilder()
        x = b.input("x", (256, 128))
        for i in range(32):
            x = b.gemm(f"m{i}", b.slice(f"s{i}", x, 1, 2, 114), b.parameter(f"w{i}", (128, 112)))
        return b.finish(x)
"""


def tight(project, rows, tiles=1, **recipe):
    rule = f'graph = "net:graph"\nprecision = "fp16"\ntiles = {tiles}\nconfig.rows = {rows}\n'
    project.write({"net.py": NET, "rules/t.toml": rule, "rules/t.recipe.json": json.dumps(recipe)})


def package(project):
    return (project.root / "build/t/t.ipupkg").read_bytes()


def test_a_leaner_plan_takes_the_place_of_one_that_does_not_fit(project):
    tight(project, 500)
    assert "t/validate: passed" in project.doit("validate:t")
    assert project.rows["place"]["note"] == "it does not fit"
    budget = int(re.sub(r"\D", "", project.rows["fit1/recipe"]["note"]))
    first = package(project)
    assert "product:product[1]" in project.doit("dump:t", "stage=plan")
    assert "modelled cycles" in project.doit("dump:t", "stage=schedule")
    project.doit("repro:t", "explain:t", "report:t")
    project.doit("build:t")
    assert not project.ran()
    tight(project, 500, budget=budget)
    project.doit("build:t")
    assert "fit1/recipe" not in project.rows
    assert package(project) == first


def test_a_search_starts_from_the_leaner_plan(project):
    tight(project, 500)
    assert "does with a budget of" in project.doit("search:t", "steps=1")
    project.doit("build:t")
    assert "fit1/recipe" not in project.rows


def test_a_search_edits_the_choices_that_keep_a_recipe_from_fitting(project):
    tight(project, 1000, 4, plans={"product": {"grid": [1, 1, 1], "passes": 2}})
    project.write({"net.py": NET.replace("(1, 512)", "(rows, 512)")})
    printed = project.doit("build:t", status=1)
    assert "the search task, which can undo choices in rules/t.recipe.json" in printed
    assert "No plan fits after 0 attempts" in project.doit("search:t", "steps=0", status=1)
    assert "looks for edits that save memory" in project.doit("search:t", "steps=2")
    project.doit("validate:t")
    assert "fit1/recipe" not in project.rows


def test_a_search_replaces_a_recipe_that_cannot_even_be_planned(project):
    tight(project, 1000, 16, plans={"product": {"grid": [1, 1, 1], "passes": 1}}, budget=99_000)
    project.write({"net.py": NET.replace("(1, 512)", "(rows, 512)")})
    project.doit("build:t", status=1)
    assert "so the search starts without it" in project.doit("search:t", "steps=0", "build:t")
    assert "grid" in project.read("rules/t.recipe.1.json")


def test_a_shard_too_large_for_any_tile_makes_the_rows_take_turns():
    b = GraphBuilder()
    x = b.broadcast("wide", b.input("x", (1, 512)), (900, 512))
    graph = b.finish(b.gemm("product", x, b.parameter("w", (16, 512))))
    assert (
        "product:product[1]"
        in planned(graph, 2, recipe={"plans": {"product": {"grid": [1, 1, 1]}}}).mid.values
    )


def test_sites_estimates_each_alternative(project):
    tight(project, 500)
    printed = project.doit("sites:t")
    offer = re.search(
        r'\["passes"\] = 1\n +or 2: [\d,]+ cycles \(\+[\d,]+\), [\d,]+ B \(-([\d,]+)\)', printed
    )
    assert int(offer[1].replace(",", "")) > 200_000  # Half of the left operand, less a little.


def test_a_plan_with_smaller_tables_takes_the_place_of_one_whose_tables_overflow(project):
    rule = 'graph = "net:shifted"\nprecision = "fp16"\ntiles = 16\n'
    project.write({"net.py": FRAGMENTED, "rules/t.toml": rule})
    assert "t/validate: passed" in project.doit("validate:t")
    assert project.rows["fit1/recipe"]["note"] == "smaller tables"
    assert "does with smaller tables" in project.doit("search:t", "steps=0")


def test_tables_that_no_recipe_could_shrink_enough_are_refused_with_no_trial(project):
    rule = 'graph = "net:interleaved"\nprecision = "fp16"\ntiles = 16\nconfig.layers = 40\n'
    project.write({"net.py": FRAGMENTED, "rules/t.toml": rule})
    assert "a Repeat for layers that are alike" in project.doit("build:t", status=1)
    assert project.rows["fit1/recipe"]["outcome"] == "failed"


def test_a_descent_ends_at_once_if_the_leanest_plan_is_far_too_large():
    graph, recipes = mlp.graph(tokens=900, width=64, hidden=512, layers=1), []

    def replan(recipe):
        recipes.append(recipe)
        return planned(graph, 2, recipe=recipe.as_json(), drop_stale=True)

    peak = int(memory(planned(graph, 2).mid).max())
    failure = Recipe(), Shortage("values", "op", 0, peak, peak // 10, "")
    assert fit.next_recipe(replan, [failure], has_casts=False) is None
    assert len(recipes) == 3  # The first plan, one step, and the leanest.


@pytest.mark.parametrize(
    ("cause", "sizes", "machine", "recipe", "expected"),
    [
        ("weights", (4, 512, 512, 3), ("fp16", 4), "r.json", 'Try more tiles or precision = "fp8".'),
        ("values", (4000, 16, 512, 1), ("fp16", 4), "r.json", "Try more tiles or a smaller batch."),
        ("values", (4, 16, 16, 1), ("fp8", 1472), "r.json", "Try a smaller batch or the search task, which"),
        ("values", (50_000, 768, 3072, 12), ("fp16", 1472), None, "Try a smaller batch."),
        ("weights", (4, 1152, 4304, 50), ("fp16", 8), None, 'Try more tiles with precision = "fp8".'),
        ("weights", (4, 1152, 4304, 99), ("fp16", 8), None, "It is too large for one chip"),
        ("tables", (4, 16, 16, 1), ("fp16", 1472), None, "Try a smaller batch."),
    ],
)
def test_the_advice_names_only_what_would_help(cause, sizes, machine, recipe, expected):
    graph = mlp.graph(**dict(zip(("tokens", "width", "hidden", "layers"), sizes, strict=True)))
    given = advice(Shortage(cause, "op", 0, 2, 1, ""), graph, Settings(*machine, "a smaller batch"), recipe)
    assert given.startswith(expected)


def test_the_advice_for_an_onnx_file_whose_plans_fail_names_its_shapes(project):
    onnx.save(model("(float[n,512] x) => (float y)", "y = MatMul(x, w:512x64)"), project.root / "m.onnx")
    project.write({"rules/t.toml": 'onnx = "m.onnx"\nprecision = "fp16"\ntiles = 1\nshapes.n = 500\n'})
    printed = project.doit("build:t", status=1)
    assert "does not fit: tile 0" in printed
    assert "or smaller [shapes] (now n = 500)." in printed
