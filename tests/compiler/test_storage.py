"""The storage binding, hazards, and casts that write over their inputs."""

import itertools
from random import Random

import numpy as np
import pytest
from attrs import evolve
from compiling import compiled, planned

from ipubuild.compiler.capacity import NoRoom
from ipubuild.compiler.chunks import SHIFT, chunks
from ipubuild.compiler.graph.builder import GraphBuilder
from ipubuild.compiler.mid.ir import Mid, Value, identity
from ipubuild.compiler.mid.layout import Layout, OwnerMap
from ipubuild.compiler.mid.storage import Binding, bind
from ipubuild.compiler.mid.verify import verify
from ipubuild.compiler.plan.choices import RecipeError
from ipubuild.errors import BuildError
from ipubuild.package.program import Calls

ROOT = Value("op", Layout((0, 4), (0, 16)), OwnerMap())
REUSE = "ReuseIfSmaller"


def test_origins_add_up_along_the_chain_and_may_be_negative():
    values = {
        "root": ROOT,
        "below": evolve(ROOT, alias="root", shift=-32),
        "plain": evolve(ROOT, alias="below"),
        "read": evolve(ROOT, alias="plain", shift=16, precision="fp8"),
    }
    read = bind(values, "read")
    assert read == Binding("root", -16)
    # Rows 1 and 2, columns 2 to 5, of an FP8 matrix 16 wide.
    spans = [(16 * row + 2, 16 * row + 6) for row in (1, 2)]
    touched = [
        byte
        for byte in range(-32, 128)
        if any(read.overlaps(span, Binding("root"), (byte, byte + 1)) for span in spans)
    ]
    assert touched == [2, 3, 4, 5, 18, 19, 20, 21]


def test_the_nearest_pointer_in_the_chain_wins():
    values = {
        "root": evolve(ROOT, count=3),
        "near": evolve(ROOT, alias="root", shift=8, count=2),
        "read": evolve(ROOT, alias="near", shift=16),
    }
    assert bind(values, "read") == Binding("root", 24, "near")


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        ({}, r"missing \(a -> b\)"),
        ({"b": evolve(ROOT, alias="a")}, r"cycle \(a -> b -> a\)"),
        ({"b": evolve(ROOT, owners=OwnerMap(1))}, "same owners"),
    ],
)
def test_backing_that_cannot_be_had(other, complaint):
    with pytest.raises(BuildError, match=complaint):
        bind({"a": evolve(ROOT, alias="b")} | other, "a")


def test_backing_must_be_materialised_first():
    values = {"x": evolve(ROOT, role="input"), "a": evolve(ROOT, alias="b"), "b": ROOT}
    with pytest.raises(BuildError, match="its storage b is not made before it"):
        verify(Mid(1, values, {}, {}, (identity("a", "x", ROOT.layout),)))


def test_hazards_agree_with_enumeration():
    random = Random(0)
    for _ in range(2000):
        sides = [
            (Binding(random.choice("ab"), random.randint(-20, 20)), sorted(random.choices(range(24), k=2)))
            for _ in range(2)
        ]
        a, b = ({(side.root, side.origin + byte) for byte in range(*span)} for side, span in sides)
        assert sides[0][0].overlaps(sides[0][1], *sides[1]) == bool(a & b)


def test_a_strided_launch_in_one_buffer_can_corrupt_across_rows_and_so_is_forbidden():
    def after(rows):
        """Each row moves on by one. No row overlaps its own source."""
        memory = list(range(160))
        for row in rows:
            memory[32 * row + 32 : 32 * row + 64] = memory[32 * row : 32 * row + 32]
        return tuple(memory)

    assert len({after(order) for order in itertools.permutations(range(4))}) > 1
    for shift in range(-160, 161, 32):
        values = {"x": evolve(ROOT, role="input"), "y": evolve(ROOT, alias="x", shift=shift)}
        mid = Mid(1, values, {}, {}, (identity("y", "x", ROOT.layout),))
        if {*range(128)} & {*range(shift, shift + 128)}:
            with pytest.raises(BuildError, match="overlaps its source"):
                verify(mid)
        else:
            verify(mid)


def test_the_chunks_of_a_cast_in_place():
    unit = 64 * 164
    found = chunks(164, 384)
    assert [(SHIFT + unit * a, SHIFT + unit * b) for a, b in found] == [(32768, 95744), (95744, 158720)]
    assert [(unit * a // 2, unit * b // 2) for a, b in found] == [(0, 31488), (31488, 62976)]
    assert chunks(513, 64) is None


def three_casts(rows=100, width=384):
    """`pair` casts both its operands, and `single` its left one."""
    builder = GraphBuilder()
    a, b, c = (builder.gelu(f"{name}.gelu", builder.input(name, (rows, width))) for name in "abc")
    weight = builder.parameter("weight", (16, width))
    return builder.finish(builder.gemm("pair", a, b), builder.gemm("single", c, weight))


def one_cast(rows, width):
    builder = GraphBuilder()
    x = builder.input("x", (1, width))
    wide = builder.broadcast("wide", x, (rows, width))
    return builder.finish(builder.gemm("only", wide, builder.parameter("weight", (16, width))))


CASTS = ["pair:left/cast", "pair:right/cast", "single:left/cast"]


def reusing(policy, graph=None):
    mid = planned(graph or three_casts(), 1, "fp8", {"cast_storage": policy}).mid
    return sorted(name for name, value in mid.values.items() if value.shift == -SHIFT)


@pytest.mark.parametrize("site", CASTS)
def test_each_cast_switches_alone_and_changes_no_bit(site):
    separate = compiled(three_casts(), 1, "fp8")
    switched = compiled(three_casts(), 1, "fp8", {"cast_storage": {"sites": {site: REUSE}}})
    assert reusing({"sites": {site: REUSE}}) == [site]
    casts = [step for step in switched.package.program.steps if isinstance(step, Calls)]
    below = {
        step.site: int(step.addresses[0, 0] - step.addresses[0, 1]) for step in casts if step.site == site
    }
    assert below == {site: SHIFT}
    counts = {step.site: len(step.tile) for step in casts if step.kernel.kind == "cast"}
    assert counts == dict.fromkeys(CASTS, 1) | {site: 2}
    for name, output in separate.run().items():
        assert output.tobytes() == switched.run()[name].tobytes()
    assert switched.cosine() > 0.99


def test_site_beats_operator_beats_default():
    assert reusing({}) == []
    assert reusing({"default": REUSE}) == CASTS
    assert reusing({"operators": {"pair": REUSE}}) == CASTS[:2]
    assert (
        reusing({"default": REUSE, "operators": {"pair": "Separate"}, "sites": {CASTS[1]: REUSE}})
        == CASTS[1:]
    )


def test_a_cast_that_cannot_reuse_its_input_stays_separate():
    assert reusing({"default": REUSE}, three_casts(128, 256)) == []  # Exactly 32,768 B saves nothing.
    assert reusing({"default": REUSE}, three_casts(520, 64)) == []  # It cannot be chunked.
    builder = GraphBuilder()
    x, weight = builder.input("x", (100, 384)), builder.parameter("weight", (16, 384))
    kept = builder.gelu("kept", x)
    graph = builder.finish(builder.gemm("of_input", x, weight), builder.gemm("of_output", kept, weight), kept)
    assert reusing({"default": REUSE}, graph) == []


def test_a_workload_that_fits_only_by_reuse():
    graph = one_cast(200, 1024)
    with pytest.raises(NoRoom):
        compiled(graph, 1, "fp8")
    result = compiled(graph, 1, "fp8", {"cast_storage": {"default": REUSE}})
    assert result.cosine() > 0.99
    assert np.isfinite(result.run()["only"]).all()


def test_a_diagnostic_build_ignores_the_default_and_refuses_overrides():
    mid = planned(three_casts(), 1, "fp8", {"cast_storage": {"default": REUSE}}, diagnostic=True).mid
    assert not any(value.alias for value in mid.values.values())
    for override in ({"operators": {"pair": REUSE}}, {"sites": {CASTS[0]: "Separate"}}):
        with pytest.raises(RecipeError, match="diagnostic build"):
            planned(three_casts(), 1, "fp8", {"cast_storage": override}, diagnostic=True)
