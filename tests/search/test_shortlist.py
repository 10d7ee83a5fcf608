"""What a round leaves out: edits that failed, that cannot fit, or that were hopeless."""

import pytest
from compiling import planned

from ipubuild.ipu.chip import chip
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.plan.recipe import Machine, parse
from ipubuild.ipu.compiler.search.estimate import Estimator
from ipubuild.ipu.compiler.search.failures import repeats
from ipubuild.ipu.compiler.search.mappings import Transposition
from ipubuild.ipu.compiler.search.problem import Problem
from ipubuild.ipu.compiler.search.proposals import Precisions
from ipubuild.ipu.compiler.search.room import may_fit
from ipubuild.ipu.compiler.search.shares import Share
from ipubuild.ipu.compiler.search.shortlist import Experience, propose, sift
from ipubuild.ipu.compiler.search.widening import widenings

POOR = {name: {"grid": [1, 1, 1]} for name in "abcd"}


def chain(names="abcd", rows=16, width=64):
    b = GraphBuilder()
    x = b.input("x", (rows, width))
    for name in names:
        x = b.gemm(name, x, b.parameter(f"{name}.weight", (width, width)))
    return b.finish(x)


def tall(rows):
    b = GraphBuilder()
    x = b.broadcast("wide", b.input("x", (1, 512)), (rows, 512))
    return b.finish(b.gemm("a", x, b.parameter("weight", (64, 512))))


def proposed(plans, graph=None, tiles=2, fits=True, **experience):
    problem = Problem(graph or chain(), Machine("fp16", tiles), {}, GeometryCache())
    recipe = parse({"plans": plans})
    return propose(problem, recipe, Transposition(), Precisions(), Experience(**experience), fits)


def edits(found):
    return [set(edit) for candidate in found.candidates for edit in candidate.edits]


@pytest.mark.parametrize(
    ("entries", "failed", "is_repeat"),
    [
        ("ax", "a", True),
        ("x", "a", False),
        ("ab", "ab", True),
        ("ax", "ab", False),
        ("abc", "abcd", True),
        ("abx", "abcd", False),
        ("a", "", False),
    ],
)
def test_an_edit_may_have_half_of_one_that_failed(entries, failed, is_repeat):
    assert repeats(set(entries), [set(failed)]) == is_repeat


def test_a_failed_edit_stays_out_when_the_incumbent_has_changed_elsewhere():
    plans = POOR | {"a": {"grid": [2, 1, 1]}}
    joined, *_ = edits(proposed(plans))
    entry = next(entry for entry in sorted(joined) if '"d"' in entry)
    # What is left of a failed joined edit, once the rest has won, is what made it fail.
    for failed in (entry,), ('plans["a"]["grid"] = [2, 1, 1]', entry):
        left = edits(proposed(plans, failed=(failed,)))
        assert len(left[0]) > 1
        assert not any(entry in edit for edit in left)


def test_a_failed_edit_does_not_come_back_as_the_effect_of_a_budget():
    def fewer_passes(**experience):
        problem = Problem(tall(60), Machine("fp16", 1), {}, GeometryCache())
        start = parse({"budget": 80_000})
        found = propose(problem, start, Transposition(), Precisions(), Experience(**experience))
        return [each for each in found.candidates if {"budget = null"} in map(set, each.edits)]

    (candidate,) = fewer_passes()
    assert not fewer_passes(failed=(('plans["a"]["passes"] = 1',),))
    assert ('plans["a"]["passes"] = 1',) in candidate.edits


def test_a_faster_plan_that_cannot_fit_is_no_candidate():
    def passes(rows):
        found = proposed({"a": {"passes": 3}}, tall(rows), 1)
        return {each.recipes[0].get("plans", {}).get("a", {}).get("passes", 1) for each in found.candidates}

    assert passes(60) >= {1, 2}
    assert passes(500) & {1, 2} == {2}


def test_a_joined_edit_leaves_out_what_would_not_fit_beside_the_rest(monkeypatch):
    monkeypatch.setattr(Problem, "fits", lambda _, plan: "plans" in plan.recipe.as_json() and poor(plan) > 1)

    def poor(plan):
        return sum(plan.decisions["plans", name, "grid"].value == (1, 1, 1) for name in POOR)

    assert sum('"grid"' in entry for entry in edits(proposed(POOR))[0]) == 2


def test_tables_and_code_count_against_a_plan(monkeypatch):
    mid = planned(chain(), 2, recipe={"plans": POOR}).mid
    assert may_fit(mid, GeometryCache(), 1)
    assert not may_fit(mid, GeometryCache(), (chip.INTERLEAVED - chip.CODE_START) // chip.ELEMENT)
    monkeypatch.setattr(chip, "TABLE_BYTES", 8)
    assert not may_fit(mid, GeometryCache(), 1)


def test_a_hopeless_edit_is_planned_again_only_if_its_neighbourhood_has_changed(monkeypatch):
    hopeless, plans = proposed(POOR).hopeless, POOR | {"a": {"grid": [2, 1, 1]}}
    afresh, asked, tried = proposed(plans), [], Problem.tried
    monkeypatch.setattr(Problem, "tried", lambda self, recipe: asked.append(recipe) or tried(self, recipe))
    assert proposed(plans, hopeless=hopeless) == afresh
    passes = [(path[1], value) for recipe in asked for path, value in recipe.entries if path[-1] == "passes"]
    assert [count for name, count in passes if name == "a"] == [2, 3]  # The third is not worth planning.
    assert "d" not in dict(passes)


def test_as_many_products_are_widened_as_fit_and_then_each_alone(monkeypatch):
    def fits(_, plan):
        wide = {name for name in POOR if plan.decisions["plans", name, "precision"].value == "fp16"}
        return len(wide) < 3 and "d" not in wide

    monkeypatch.setattr(Problem, "fits", fits)
    problem = Problem(chain(), Machine("fp8", 1), dict.fromkeys(POOR, -4), GeometryCache())
    assert [len(each.undoing) for each in widenings(problem, parse({}))] == [2, 1, 1, 1]


@pytest.mark.parametrize("fits", [True, False])
def test_the_shares_of_a_round_find_between_them_what_is_hopeless(fits):
    problem, recipe = Problem(chain(), Machine("fp16", 2), {}, GeometryCache()), parse({"plans": POOR})
    whole = proposed(POOR, fits=fits)
    parts = [sift(problem, recipe, Precisions(), Experience(), fits, Share(index, 3)) for index in range(3)]
    assert all(parts)
    assert sorted(hopeless := [key for part in parts for key in part]) == sorted(whole.hopeless)
    assert proposed(POOR, fits=fits, hopeless=tuple(hopeless)) == whole


def test_an_edit_costs_the_same_beside_the_incumbent_as_alone():
    problem = Problem(chain(), Machine("fp16", 4), {}, GeometryCache())
    incumbent, _ = problem.tried(parse({}))
    edits = [{path: other} for path, made in incumbent.decisions.items() for other in made.others]
    edits.append({("owners", "results", "b:product"): OwnerMap(1)})
    tried = [problem.tried(incumbent.recipe.edited(edit)) for edit in edits]
    assert [cost for _, cost in tried] == [Estimator(GeometryCache()).cycles(each.mid) for each, _ in tried]
    assert len({cost for _, cost in tried}) > 3
