"""A release's model rules, and the files beside them, still mean the same. The packages' bytes may change."""

import json
import re
import shutil

import numpy as np
from release import stored
from release.releases import for_each, since


def package(project, name):
    return (project.path / f"build/{name}/{name}.ipupkg").read_bytes()


def words(line):
    return " ".join(re.findall(r"[\w.:/]+", line)) + " "


@for_each("models")
def test_a_rule_builds_the_same_model(release, contents, facts, built, name):
    frozen = name if name in contents.samples else "tower"
    file = f"build/{name}/{name}.ipupkg"
    built.ipubuild("run", file, *contents.samples[frozen], "-o", "out.npz")
    tolerance = 0.05 if name in contents.fp8 else 0.005  # FP8 magnifies a change in the order of sums.
    with np.load(built.path / "out.npz") as now, np.load(release / f"packages/{frozen}.npz") as then:
        assert {key: now[key].shape for key in now} == {key: then[key].shape for key in then}
        for key in then:
            assert np.linalg.norm(now[key] - then[key]) <= tolerance * np.linalg.norm(then[key])
    summary = json.loads(built.ipubuild("inspect", file, "--json"))
    for field in "tiles", "inputs":
        assert summary[field] == facts["inspected"][frozen][field]


def test_every_choice_of_the_recipe_is_applied(contents, facts, built):
    lines = [words(line) for line in built.doit(f"sites:{contents.recipe}").splitlines()]
    assert facts["choices"]
    assert [
        each for each in facts["choices"] if not any(line.startswith(words(each)) for line in lines)
    ] == []
    kernels = json.loads(built.ipubuild("inspect", "build/mixer/mixer.ipupkg", "--json"))["kernels"]
    assert {"merge", "softmax_fp8"} <= set(kernels)  # The planner would choose neither for itself.


def test_the_scales_are_applied(built):
    built.doit("validate:mixer", "validate:tower")
    saved = built.json("rules/mixer.scales.json")
    saved["scales"]["narrow"] = -16
    built.write({"rules/mixer.scales.json": json.dumps(saved)})
    built.doit("validate:mixer", status=1)
    assert built.rows["validate"]["passed"] is False


@since("e314566")
def test_the_scales_know_their_weights(built):
    assert "other weights" not in built.doit("build:mixer")
    built.replace("rules/mixer.toml", "seed = 7", "seed = 8")
    assert "other weights" in built.doit("build:mixer")


@since("e314566")
def test_the_means_read_back_and_are_applied(facts, built):
    assert {name: stored.means(built.path, name) for name in facts["means"]} == facts["means"]
    assert any(np.any(vectors) for vectors in facts["means"]["pooled"].values())
    listing = built.doit("dump:pooled", "stage=centre")
    assert [name for name in facts["means"]["pooled"] if f"{name}~" not in listing] == []


@since("e314566")
def test_text_and_onnx_rules_and_their_limits_still_validate(built):
    built.doit(*(f"validate:{name}" for name in ("text", "encoder", "convolved", "pooled", "variety")))
    built.replace("rules/text.toml", "max_relative_error = 0.02", "max_relative_error = 1e-9")
    built.doit("validate:text", status=1)
    assert built.rows["validate"]["passed"] is False


def test_the_revision_file_outranks_the_branch(release, built):
    moved = "1" * 40
    built.cache_hub_model(moved)
    built.replace(f"downloads/hub/models--acme--tiny/snapshots/{moved}/config.json", "0.01", "0.5")
    built.doit("build:hub")
    assert package(built, "hub") == package(built, "tower")
    assert built.read("rules/hub.revision.json") == (release / "project/rules/hub.revision.json").read_text()
    (built.path / "rules/hub.revision.json").unlink()
    built.doit("hub/graph")
    assert built.json("rules/hub.revision.json")["commit"] == moved


def test_a_search_resumes_from_its_checkpoint(built):
    then = built.json("mlp.search.json")
    assert then["attempts"] and then["visited"] and len(then["history"]) > 1
    shutil.copy(built.path / "mlp.search.json", built.path / "build")

    built.doit("search:mlp", "steps=0")
    now = built.json("build/mlp.search.json")
    for field in "attempts", "recipe", "visited", "history", "origin":
        assert now[field] == then[field]
    assert now["failures"] == then.get("failures", [])
    assert now["hopeless"] == []  # Those were estimates at another price.
    assert built.json("rules/mlp.recipe.json") == then["recipe"]

    built.doit("search:mlp", f"steps={then['attempts'] + 1}")
    now = built.json("build/mlp.search.json")
    assert now["attempts"] - then["attempts"] in (0, 1)  # A later planner may have nothing left to try.
    for field in "visited", "history":
        assert now[field][: len(then[field])] == then[field]
