"""Checkpoints: their bookkeeping, and the migration of versions 1 to 3."""

import pytest
from compiling import compiled, planned

from ipubuild.core.errors import BuildError
from ipubuild.graph import GraphBuilder
from ipubuild.ipu.compiler.plan.recipe import Machine, plain
from ipubuild.ipu.compiler.search.candidates import Candidate
from ipubuild.ipu.compiler.search.checkpoint import Checkpoint, context_of, read
from ipubuild.ipu.compiler.search.mappings import Transposition
from ipubuild.ipu.models.architectures import mlp

GRAPH, MACHINE = mlp.graph(tokens=70, width=64, hidden=96, layers=2), Machine("fp8", 64)
PLANS = {"plans": {"block.up": {"grid": [8, 6, 1]}}}
SITE = {"source": "block.up", "local": {"role": "left/cast", "coordinates": []}}
REUSE = {"cast_storage": {"default": "ReuseIfSmaller"}}
CURRENT = {"version": 1, **PLANS, **REUSE, "cast_before_copies": ["block.up:left/cast"]}


def saved(version, recipe, **more):
    old = {"mapping": None, "mapping_checked": True} if version < 4 else {}
    context = context_of(GRAPH, MACHINE, None)
    return {"version": version, "context": context, "recipe": PLANS | recipe, "attempts": 5, **old, **more}


def opened(document, graph=GRAPH, machine=MACHINE):
    return read(document, graph, machine, {"block.up": -4, "block.down": -4}, None)


FIRST_RELEASE = """precision fp8
tiles 64
mapping None
x: [4, 16] = input()
cube: [1, 4, 16] = reshape(x)
wide: [2, 4, 16] = broadcast(cube)
part: [2, 4, 8] = slice(wide, axis=2, start=0)
turned: [2, 4, 16] = transpose(wide, axes=(0, 1, 2))
both: [2, 4, 24] = concat(part, turned, axis=2)
attend: [2, 4, 24] = attention(both, both, both, heads=2)
g: [24] = parameter(g)
norm: [2, 4, 24] = layernorm(attend, g, g, epsilon=1e-05)
sum: [2, 4, 24] = add(norm, g)
return sum"""


def test_the_first_releases_text_of_a_graph_is_that_graph_and_no_other():
    def graph(step=1, **attending):
        b = GraphBuilder()
        x = b.broadcast("wide", b.reshape("cube", b.input("x", (4, 16)), (1, 4, 16)), (2, 4, 16))
        x = b.concat(
            "both", [b.slice("part", x, -1, 0, 8 * step, step), b.transpose("turned", x, (0, 1, -1))], -1
        )
        x = b.layernorm(
            "norm", b.attention("attend", x, x, x, heads=2, **attending), g := b.parameter("g", (24,)), g
        )
        return b.finish(b.add("sum", x, g))

    document = {"version": 4, "context": FIRST_RELEASE, "recipe": {}, "attempts": 5}
    state = opened(document, graph())
    assert (state.attempts, state.context) == (5, context_of(graph(), MACHINE, None))
    for other in graph(step=2), graph(causal=True), graph(scale=0.5):
        with pytest.raises(BuildError, match="another graph"):
            opened(document, other)


def test_only_attempts_up_to_the_winner_count_and_are_visited():
    a, b, c = (Candidate(({"name": name}, {"alias": name}), 0, name) for name in "abc")
    state = Checkpoint("", {"name": "start"}, attempts=1)
    assert state.shortlist([a, b, c], 3) == [a, b]
    won = state.attempted().lost(a).attempted().won(b, 100)
    assert (won.attempts, won.recipe, won.history[-1].cycles) == (3, {"name": "b"}, 100)
    assert won.shortlist([Candidate(({"alias": "a"},), 0, ""), b, c], 8) == [c]
    lost = state.attempted().lost(a).attempted().lost(b).attempted().lost(c)
    assert (lost.attempts, lost.recipe, lost.shortlist([a, b, c], 8)) == (4, state.recipe, [])


@pytest.mark.parametrize(
    ("version", "recipe", "keeps_visited"),
    [
        (1, {"cast_before_copies": [["block.up", 0]], "in_place_casts": True}, False),
        (1, {"early_casts": ["block.up"], "in_place_casts": True}, False),
        (2, {"cast_before_copies": [SITE], "in_place_casts": True}, True),
        (3, {"cast_before_copies": [SITE], **REUSE}, True),
    ],
)
def test_an_old_checkpoint_rebuilds_the_same_program(version, recipe, keeps_visited):
    state = opened(saved(version, recipe, visited=[PLANS | recipe, {}]))
    assert (state.version, state.attempts, state.recipe) == (4, 5, CURRENT)
    assert state.visited == ((CURRENT, {"version": 1}) if keeps_visited else ())
    assert planned(GRAPH, 64, "fp8", state.recipe).mid == planned(GRAPH, 64, "fp8", CURRENT).mid
    assert opened(plain(state)) == state


def test_a_global_mapping_becomes_owners_and_still_computes():
    mapping = Transposition(64, 8).mapping(64).tolist()
    state = opened(saved(3, {}, mapping=mapping, visited=[PLANS]))
    assert state.visited == (state.recipe,)
    assert state.recipe["owners"]["inputs"]["x"]["embedding"] == mapping
    mapped, unmapped = (compiled(GRAPH, 64, "fp8", recipe) for recipe in (state.recipe, PLANS))
    assert mapped.package.program.steps[0].tile.tolist() == mapping
    assert mapped.run()["block.0"].tobytes() == unmapped.run()["block.0"].tobytes()
    assert mapped.cosine() > 0.99


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        (saved(5, {}), "reads versions 1 to 4"),
        ([], "its version is None"),
        (saved(2, {"in_place_casts": False, **REUSE}), "both in_place_casts and cast_storage"),
        (saved(1, {"cast_before_copies": [["block.up", 1]]}), "no such cast"),
        (saved(3, {}, mapping=[0, 0]), "each tile from 0 to 63 once"),
        (saved(4, {}, mapping=None), "unknown field 'mapping'"),
        (saved(4, {"in_place_casts": True}), "unknown key in_place_casts"),
    ],
)
def test_a_faulty_checkpoint_is_refused(document, complaint):
    with pytest.raises(BuildError, match=complaint):
        opened(document)


def test_a_checkpoint_of_another_graph_or_config_says_what_differs():
    with pytest.raises(BuildError, match=r"(?s)saved: tiles 64.*now: +tiles 32"):
        opened(saved(4, {}), machine=Machine("fp8", 32))
    with pytest.raises(BuildError, match=r"(?s)saved: .*70.*now: .*71"):
        opened(saved(4, {}), mlp.graph(tokens=71, width=64, hidden=96, layers=2))
