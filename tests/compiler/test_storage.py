"""The storage binding, hazards, and casts that write over their inputs."""

from random import Random

import numpy as np
import pytest
from attrs import evolve
from compiling import compiled, packaged, planned, reader, relative_error

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.capacity import NoRoom
from ipubuild.ipu.compiler.chunks import SHIFT, chunks
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.mid.ir import Copy, Mid, Probe, Repeat, Value, Windows, identity
from ipubuild.ipu.compiler.mid.layout import Layout, OwnerMap
from ipubuild.ipu.compiler.mid.storage import Binding, bind
from ipubuild.ipu.compiler.mid.verify import verify
from ipubuild.ipu.compiler.plan.choices import RecipeError
from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.models.inputs import seeds
from ipubuild.ipu.models.reference import fp32
from ipubuild.ipu.package.host import Host, Input
from ipubuild.ipu.package.program import Calls
from ipubuild.ipu.sim.device import Device

ROOT = Value("op", Layout((0, 4), (0, 16)), OwnerMap())
REUSE = "ReuseIfSmaller"


def on_one_tile(values, *steps):
    """A mid program whose input is `x`, as a package."""
    mid = Mid(1, values, {"x": (164, 384)}, {}, (Repeat(steps),), Host((Input("x", (164, 384)),)))
    verify(mid)
    return packaged(mid)[1]


def addresses(package, site):
    return next(
        step for step in package.program.steps if isinstance(step, Calls) and step.site == site
    ).addresses


def test_origins_add_up_along_the_chain_and_may_be_negative():
    graph, policy = one_cast(164, 384), {"cast_storage": {"default": REUSE}}
    result = compiled(graph, 1, "fp8", policy)
    (root,) = (each.address for each in result.package.program.symbols if each.name == "only:left")
    assert root % SHIFT == 0
    assert (addresses(result.package, "only:left/cast") - root).tolist() == [[32768, 0], [95744, 31488]]
    assert addresses(result.package, "only:product")[0, 0] == root

    # The same cast by way of two more links, one of them upwards.
    values, cast = dict(result.planned.mid.values), result.planned.mid.values["only:left/cast"]
    values["below"] = evolve(values["only:left"], alias="only:left", shift=-2 * SHIFT)
    values["plain"] = evolve(values["below"], alias="below", shift=0)
    values["only:left/cast"] = evolve(cast, alias="plain", shift=SHIFT)
    _, longer = packaged(evolve(result.planned.mid, values=values), result.planned.weights, reader(graph))
    assert np.diff(addresses(longer, "only:left/cast")).ravel().tolist() == [-32768, 31488 - 95744]
    assert (
        Device(longer, refill=True).run(seeds.inputs(graph, 0))["only"].tobytes()
        == result.run()["only"].tobytes()
    )


@pytest.mark.parametrize("tiles", [1, 1472])
def test_calls_and_transfers_follow_the_nearest_pointer_in_the_chain(tiles):
    """The root has four layers' weights. A link steps over two at a time, and its alias is the second."""
    graph = (
        mlp.graph(tokens=729, width=1152, hidden=4304, layers=4)
        if tiles > 1
        else mlp.graph(tokens=9, width=64, hidden=96, layers=4)
    )
    whole = planned(
        graph, tiles, recipe={"resident": {f"block.{name}:right": False for name in ("up", "down")}}
    )
    values, moved = dict(whole.mid.values), {}
    for name in "block.up.weight", "block.down.weight":
        root = values[name]
        pair = evolve(root.layout, groups=2, stack=2)
        values[f"{name}/pairs"] = evolve(root, layout=pair, count=2, alias=name)
        values[moved.setdefault(name, f"{name}/odd")] = evolve(
            root, count=1, alias=f"{name}/pairs", shift=root.size
        )

    def redirected(region):
        def step_of(step):
            windows = {moved.get(name, name): each for name, each in getattr(step, "windows", {}).items()}
            return evolve(step, windows=windows) if windows else step

        return evolve(region, count=min(2, region.count), body=tuple(map(step_of, region.body)))

    read, inputs = reader(graph), seeds.inputs(graph, 0)
    _, package = packaged(evolve(whole.mid, values=values).rewritten(redirected), whole.weights, read)
    odd = lambda tensor: read(evolve(tensor, name=tensor.name.replace(".1.", ".3.").replace(".0.", ".1.")))  # noqa: E731
    (loop,) = (node for node in graph.nodes if node.name == "block")
    wanted = fp32.evaluate(evolve(graph, nodes=(*graph.nodes[:-1], evolve(loop, count=2))), odd, inputs)
    assert relative_error(Device(package, refill=True).run(inputs)["block.0"], wanted["block.0"]) < 0.002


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
        verify(Mid(1, values, {}, {}, (Repeat((identity("a", "x", ROOT.layout),)),)))


def test_hazards_agree_with_enumeration():
    random = Random(0)
    for _ in range(2000):
        sides = [
            (Binding(random.choice("ab"), random.randint(-20, 20)), sorted(random.choices(range(24), k=2)))
            for _ in range(2)
        ]
        a, b = ({(side.root, side.origin + byte) for byte in range(*span)} for side, span in sides)
        assert sides[0][0].overlaps(sides[0][1], *sides[1]) == bool(a & b)


@pytest.mark.parametrize("shift", [-125_952, -125_920, -32, 0, 32, 125_920, 125_952])
def test_a_strided_copy_within_one_buffer_is_right_or_refused(shift):
    """The copy moves each row of x[164, 384] down by one. Workers take a launch's rows in no fixed order."""
    x = Value("op", Layout((0, 164), (0, 384)), OwnerMap(), role="input")
    values = {"x": x, "y": evolve(x, role="transient", alias="x", shift=shift)}
    steps = Copy("y", {"x": Windows.of((0, 0, 1, 0, 163, 384))}), Probe("y", "y", (164, 384))
    if abs(shift) < x.size:
        with pytest.raises(BuildError, match="overlaps its source"):
            on_one_tile(values, *steps)
        return
    package, given = (
        on_one_tile(values, *steps),
        np.random.default_rng(0).normal(size=(164, 384)).astype("f2"),
    )
    (launch,) = (
        step for step in package.program.steps if isinstance(step, Calls) and step.kernel.kind == "copy"
    )
    assert launch.arguments.tolist() == [[163 * 32, 24, 164 * 32, 164 * 32]]
    assert np.diff(launch.addresses).item() == shift + 32
    assert np.array_equal(Device(package).run({"x": given})["y"], np.pad(given[:-1], ((1, 0), (0, 0))))
    # Moved onto its source, so that one worker would overwrite the row of the next, the simulator refuses it.
    launch.addresses[0, 1] = launch.addresses[0, 0] + 164 * 32
    with pytest.raises(BuildError, match="a result overlaps another operand"):
        Device(package)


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
    kept = builder.gemm("kept", x, builder.parameter("square", (384, 384)), fp16=True)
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
