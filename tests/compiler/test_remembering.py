"""What earlier plans worked out saves time, and changes no plan."""

import numpy as np
import pytest

from ipubuild.ipu.compiler import remembering
from ipubuild.ipu.compiler.graph.inputs import scaled
from ipubuild.ipu.compiler.plan.lower.views import view_of
from ipubuild.ipu.compiler.plan.planner import plan
from ipubuild.ipu.compiler.plan.prices import Shard
from ipubuild.ipu.compiler.plan.recipe import Machine, Recipe
from ipubuild.ipu.compiler.remembering import Results, remembered
from ipubuild.ipu.models.architectures import vit


@pytest.fixture
def results(monkeypatch):
    def use(**settings):
        monkeypatch.setattr(remembering, "RESULTS", fresh := Results(**settings))
        return fresh

    return use


def test_arguments_are_known_by_their_content(results):
    def arguments():
        zeros = np.zeros(2, np.int64)
        return [
            zeros,
            zeros + 1,
            zeros[:, None],
            zeros.view(float),
            [(1, 2)],
            Shard(zeros, 1),
            Shard(zeros, 2),
        ]

    results()
    asked = []
    noted = remembered(lambda argument, also=0: asked.append(argument))
    for argument in *arguments(), *arguments():
        noted(argument)
        noted(argument, also=1)
    assert len(asked) == 2 * len(arguments())


def test_a_shared_result_cannot_be_changed():
    for array in remembered(np.arange)(3), view_of("x", (4, 4)).permuted(0).table:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


def test_results_are_forgotten_at_the_capacity_and_shared_memory_counts_once(results):
    kept = results(capacity=200_000)
    for name in "abc":
        view_of(name, (10_000, 1))
    assert len(kept.known) == 4
    view_of("d", (10_001, 1))
    assert len(kept.known) == 1


def test_a_plan_does_not_depend_on_the_plans_before_it(results):
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
    graph = vit.graph(1, image_size=64, patch_size=16, num_labels=10, **sizes)

    def planned(recipe):
        made = plan(graph, Machine("fp8", 16), dict.fromkeys(scaled(graph), -4), recipe, drop_stale=True)
        return made.mid, made.decisions

    kept = results()
    decisions, for_one = planned(Recipe())[1], len(kept.known)
    edits = [{path: made.others[0]} for path, made in decisions.items() if made.others][::7]
    recipes = [Recipe().edited(edit) for edit in edits]
    remembering_all = list(map(planned, recipes))
    assert len(recipes) > 5
    assert len(kept.known) < 2 * for_one  # All the edits together took less work than the first plan.
    results(capacity=0)
    assert list(map(planned, recipes)) == remembering_all
