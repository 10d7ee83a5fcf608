"""A search's bookkeeping, with made-up candidates."""

from types import SimpleNamespace

import pytest

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.search.candidates import Candidate
from ipubuild.ipu.compiler.search.checkpoint import Checkpoint, Improvement
from ipubuild.ipu.compiler.search.proposals import Precisions
from ipubuild.ipu.compiler.search.shortlist import Round
from ipubuild.ipu.tasks.search.accuracy import Judge, Miss, min_cosine
from ipubuild.ipu.tasks.search.rounds import Search
from ipubuild.ipu.tasks.search.trials import Trial

START = Checkpoint("", {"name": ""}, history=(Improvement(0, 100, "start"),))


@pytest.fixture
def search(monkeypatch):
    """Each letter is an entry, and a capital is a precision. A recipe's name is its entries, in order."""

    def make(cycles, edits, steps, width=1, judge=None, too_large=""):
        def proposals(_, state, fits=True):
            held = state.recipe["name"]
            candidates = [
                Candidate(
                    ({"name": held + edit},),
                    0,
                    edit,
                    (tuple(edit),),
                    tuple(filter(str.isupper, edit)),
                    edit not in too_large,
                )
                for edit in edits
                if not set(edit) & set(held)
            ]
            return Round(state.recipe, tuple(candidates), {}, {}, (f"hopeless beside {held}",))

        monkeypatch.setattr(Search, "_proposals", proposals)
        context = SimpleNamespace(say=print, target=SimpleNamespace(name="t"))
        evaluator = SimpleNamespace(
            width=lambda: width, cycles=lambda trials: [cycles.get(each.recipe["name"]) for each in trials]
        )
        return Search(context, evaluator, Trial("", {}, {}), steps, False, Precisions(), judge)

    return make


@pytest.mark.parametrize("width", [1, 2, 5])
@pytest.mark.parametrize("pause", [1, 2, 3, 6])
def test_neither_speculation_nor_a_pause_brings_back_an_edit_that_failed(search, width, pause):
    cycles = {"b": 100, "c": 90, "cd": 80, "cde": 85, "cdf": 95, "cdg": 10, "ax": 1, "ca": 1, "cb": 1}
    edits = ["a", "ax", *"bcdefg"]
    *_, state = search(cycles, edits, pause, width).rounds(START, 100)
    *_, state = state, *search(cycles, edits, 6, width).rounds(state, state.history[-1].cycles)
    assert [(step.attempts, step.change) for step in state.history[1:]] == [(3, "c"), (4, "d")]
    assert [recipe["name"] for recipe in state.visited] == ["", "a", "b", "c", "cd", "cde", "cdf"]
    assert [each.entries for each in state.failures] == [("a",), ("b",), ("e",), ("f",)]
    assert (state.experience().failed, state.hopeless) == ((("a",), ("b",)), ("hopeless beside c",))


@pytest.mark.parametrize(("joined", "attempts"), [(111, 2), (109, 3)])
def test_the_rest_of_a_joined_edit_is_tried_only_if_it_gained_there(search, joined, attempts):
    *_, state = search({"ab": joined, "a": 110, "b": joined - 10}, ["ab", "a", "b"], 3).rounds(START, 100)
    assert state.attempts == attempts


def test_only_a_faster_candidate_is_validated_and_a_miss_is_blamed_on_its_precisions(search):
    judged = []

    def miss(trial):
        judged.append(trial.recipe["name"])
        return Miss(0.9, None) if "P" in judged[-1] else None

    cycles = {"Pa": 50, "P": 60, "b": 100, "a": 90, "aP": 50}
    states = list(search(cycles, ["Pa", "P", "b", "a"], 8, 2, SimpleNamespace(miss=miss)).rounds(START, 100))
    assert judged == ["Pa", "a"]
    assert [(state.attempts, state.recipe["name"]) for state in states] == [(3, "a")]


@pytest.mark.parametrize(
    ("miss", "excused"),
    [
        (Miss(0.96, None), True),
        (Miss(0.94, None), False),
        (Miss(0.96, {"max_error": 1}), False),
        (Miss(0.96, {"max_error": 0.5}), True),
    ],
)
def test_a_miss_stands_until_the_limits_would_let_it_pass(miss, excused):
    assert Judge(None, None, {"max_error": 1}, 0.95).excuses(miss.blaming(("a",), 1)) == excused


@pytest.mark.parametrize("text", ["", "0", "-1", "1.01", "nan", "inf", "99%"])
def test_min_cosine_must_be_a_cosine(text):
    with pytest.raises(BuildError, match="above 0 and at most 1"):
        min_cosine({"min_cosine": text})


def test_a_leaner_step_that_cannot_fit_yet_costs_no_attempt(search):
    states = search({"ab": 7}, "ab", 1, too_large="a").slimmed(Checkpoint("", {"name": ""}))
    assert [(state.attempts, state.recipe["name"]) for state in states] == [(0, "a"), (1, "ab")]
