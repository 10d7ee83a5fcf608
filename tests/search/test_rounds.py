from types import SimpleNamespace

import pytest

from ipubuild.compiler.search.checkpoint import Checkpoint
from ipubuild.compiler.search.shortlist import Candidate, Round
from ipubuild.workflows.search.rounds import Search
from ipubuild.workflows.search.trials import Trial

CYCLES = {"a": None, "b": 100, "c": 90, "d": 80, "e": 85, "f": 95, "g": 10}


@pytest.mark.parametrize("width", [1, 2, 5])
def test_speculation_changes_neither_attempts_nor_visited(width, monkeypatch):
    candidates = tuple(Candidate(({"name": name},), 0, name) for name in CYCLES)
    monkeypatch.setattr(Search, "_proposals", lambda _, state: Round(state.recipe, candidates, {}, {}))
    context = SimpleNamespace(say=print, target=SimpleNamespace(name="t"))
    evaluator = SimpleNamespace(
        width=lambda: width, cycles=lambda trials: [CYCLES[each.recipe["name"]] for each in trials]
    )
    search = Search(context, evaluator, Trial("", {}, {}), 6, False, False)
    states = list(search.rounds(Checkpoint("", {"name": "-"}), 100))
    assert [(state.attempts, state.recipe["name"]) for state in states] == [(3, "c"), (4, "d"), (6, "d")]
    assert "".join(recipe["name"] for recipe in states[-1].visited) == "-abcdef"
