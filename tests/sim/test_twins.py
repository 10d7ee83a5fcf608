"""Native twins give the bits of the WebAssembly that they stand for, and stand for nothing else."""

import ctypes
import functools

import numpy as np
import pytest
from attrs import evolve
from compiling import _code, _object, compiled, planned

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import chip, formulas, kernels
from ipubuild.ipu.chip.calls import KERNEL_MEMORY
from ipubuild.ipu.compiler.graph.biases import centrable
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.graph.centring import centred
from ipubuild.ipu.compiler.graph.ir import Tensor
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.kernels import toolchain
from ipubuild.ipu.kernels.sources import sources_of
from ipubuild.ipu.models.architectures import siglip
from ipubuild.ipu.package.program import Calls
from ipubuild.ipu.sim import native, settings
from ipubuild.ipu.sim.calls import CallStep
from ipubuild.ipu.sim.fingerprint import fingerprints
from ipubuild.ipu.sim.sandbox import Overflow, Sandbox

TILES, FIRST, SPACING = 24, 0x60000, 0x20000
NAMES = [kernel.name for kernel in native.KNOWN.values()]
each_instruction_set = pytest.mark.parametrize("cpu", settings.instruction_sets())
needs_twins = pytest.mark.skipif(not settings.instruction_sets(), reason="this processor has no twins")


@functools.cache
def model(precision="fp16"):
    """Its additions are kept apart by other operators, so that each is a kernel of its own."""
    builder = GraphBuilder()
    x = builder.input("x", (1, 32, 64))
    weight = builder.parameter("weight", (64, 64), Tensor("weight", (64, 64)))
    bias = builder.parameter("bias", (64,), Tensor("bias", (64,)))
    y = builder.gelu("gelu", builder.add("biased", builder.gemm("up", x, weight), bias))
    y = builder.add("shifted", builder.attention("attention", y, y, y, heads=2), bias)
    y = builder.add("out", builder.gemm("down", y, weight), x)
    return compiled(builder.finish(y), 8, precision)


def output(**changes):
    """The model's, with these changes to its package."""
    return evolve(model(), package=evolve(model().package, **changes)).run()["out"]


@functools.cache
def described():
    """Today's kernels that have twins, by name. The compiler generates the elementwise ones."""
    one_row = {"grid": [32, 1]}
    sizes = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
    graph = siglip.graph(image_size=384, patch_size=14, num_hidden_layers=2, **sizes)
    plans = [model().planned, planned(centred(graph, centrable(graph)), 1472, "fp8")]
    in_rows = {f"encoder.residual{index}": {"grid": [729, 2]} for index in (1, 2)}
    in_rows |= {"encoder.out": {"fused": True}, "encoder.down": {"fused": False}}
    plans.append(planned(graph, 1472, "fp8", {"plans": in_rows}))
    plans.append(planned(model().graph, 32, recipe={"plans": {"gelu": one_row, "shifted": one_row}}))
    generated = {each.name: each for plan in plans for each in expand(plan.mid).kernels.values()}
    return {own.name: own if own.source else generated[own.name] for own in native.KNOWN.values()}


def code():
    return _code(frozenset(described().values())).code


@pytest.fixture
def native_calls(monkeypatch):
    """Turns the twins on, and has the name of each that then runs."""
    monkeypatch.setenv("IPUBUILD_SIM_CPU", settings.instruction_sets()[0])
    names, call = set(), native._call
    monkeypatch.setattr(native, "_call", lambda twin, *rest: names.add(twin.__name__) or call(twin, *rest))
    return names


def test_the_known_fingerprints_are_those_of_todays_kernels():
    """If this fails, make the twin in sim/twins.py match its kernel again, and update native.KNOWN."""
    found = fingerprints(code())
    assert {own.name: digest for digest, own in native.KNOWN.items()} == {
        name: found[f"kernel_{name}"] for name in NAMES
    }


def random_calls(kernel, random):
    """One on each tile, of all sizes up to a few panels, so that most have padding and a last short block."""
    ranges = {"size": (1, 90), "scale": (-16, 2 if kernel.kind == "gemm" else 16), "integer": (0, 1)}
    own = {"count": (1, 7), "x1_rows": (70, 100), "x2_rows": (70, 100), "x1_columns": (70, 200)}
    own["first_row"] = 0, 30
    columns = [
        random.uniform(0.1, 2, TILES).astype(np.float32).view(np.int32)
        if kind == "float"
        else random.integers(*own.get(name, ranges[kind]), TILES)
        for name, kind in kernel.arguments
    ]
    operands = len(kernel.operands)
    addresses = FIRST + SPACING * np.arange(operands) + 8 * random.integers(8, size=(TILES, operands))
    return Calls("site", kernel, (0,) * operands, np.arange(TILES), addresses, np.transpose(columns))


def random_tiles(kernel, random):
    """Tiles hold any bits, or ordinary numbers, or those with a few that are not, or just zeros."""
    size = chip.TILE_BYTES // 2
    halves = (random.standard_normal((4, size), np.float32) * 3).astype("<f2").view("<u2")
    halves[0] = random.integers(1 << 16, size=size)
    if kernel.name == "gemm_fp8":
        halves[1:].view("u1")[halves[1:].view("u1") == 0x80] = 0
    odd = [0, 0x8000, 1, 0x83FF, 0x7BFF, 0x7C00, 0xFC00, 0x7E00, 0xFF80]
    halves[2, random.integers(size, size=size // 300)] = random.choice(odd, size // 300)
    halves[3] = random.choice(odd[:2], size) & (0 if kernel.name == "gemm_fp8" else 0xFFFF)
    return halves[np.resize([0, 1, 2, 1, 3, 1, 1, 1], TILES)].view("u1").ravel()


@each_instruction_set
@pytest.mark.parametrize("name", NAMES)
def test_a_twin_leaves_every_byte_as_its_kernel_does(name, cpu, monkeypatch):
    monkeypatch.setattr(CallStep, "_compare", lambda *_: None)  # The twin alone must find an overflow.
    kernel, random = described()[name], np.random.default_rng(0)
    sandbox = Sandbox(code(), TILES, 1 << 16, settings.Settings(cpu, 1, 60))
    scratch = np.empty((1, native.SCRATCH_BYTES), np.uint8)
    twin = functools.partial(native._call, native._build(cpu)[name], scratch)
    tiles, made = sandbox.bytes[KERNEL_MEMORY:][: TILES * chip.TILE_BYTES], []

    size = chip.TILE_BYTES

    def counting(*arguments):
        made.append(twin(*arguments))
        return made[-1]

    for _ in range(3):
        calls, before, after = random_calls(kernel, random), random_tiles(kernel, random), []
        assert max(map(max, formulas.extents(kernel, calls.arguments))) < SPACING - 64
        for each in None, counting:
            tiles[:], overflows = before, []
            for row in range(TILES):  # One at a time, since a twin may decline one.
                columns = {
                    key: getattr(calls, key)[row : row + 1] for key in ("tile", "addresses", "arguments")
                }
                step, own = (
                    CallStep(sandbox, evolve(calls, **columns), each),
                    slice(row * size, (row + 1) * size),
                )
                try:
                    sandbox.run(step(0))
                except Overflow:
                    tiles[own] = before[own]
                    overflows.append(row)
            after.append((tiles.copy(), overflows))
        assert np.array_equal(after[0][0], after[1][0]) and not np.array_equal(before, after[0][0])
        assert after[0][1] == after[1][1]
    assert np.mean(made) > 0.5


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_neither_the_processor_nor_the_threads_change_a_bit(precision, monkeypatch):
    outputs = set()
    monkeypatch.setattr("ipubuild.ipu.sim.threads._THREAD_BYTES", 1)
    for cpu in "wasm", "baseline", *settings.instruction_sets():
        for threads in "1", "2", "5":
            monkeypatch.setenv("IPUBUILD_SIM_CPU", cpu)
            monkeypatch.setenv("IPUBUILD_SIM_THREADS", threads)
            outputs.add(model(precision).run()["out"].tobytes())
    assert len(outputs) == 1 and model(precision).cosine() > 0.99


@needs_twins
def test_twins_run_only_when_asked_for_or_worthwhile(native_calls, monkeypatch):
    for cpu, worthwhile, runs in ("wasm", 1, False), ("auto", 10**9, False), ("auto", 10**5, True):
        monkeypatch.setenv("IPUBUILD_SIM_CPU", cpu)
        monkeypatch.setattr(native, "_WORTHWHILE", worthwhile)
        output()
        assert ("gemm" in native_calls) == runs


@needs_twins
@pytest.mark.parametrize(
    "old, new",
    [(b"2 * call->scale", b"2 * call->scale + 1"), (b"+= left[i / 4]", b"-= left[i / 4]")],
    ids=["in its body", "in a function that it calls"],
)
def test_a_changed_kernel_is_the_one_that_runs(native_calls, old, new):
    right = output()
    assert "gemm" in native_calls
    native_calls.clear()
    objects = {each.name: _object(each) for each in expand(model().planned.mid).kernels.values()}
    sources = {name: text.replace(old, new) for name, text in sources_of("gemm.c").items()}
    objects["gemm"] = toolchain.compile_kernel(kernels.gemm("fp16"), sources)
    assert not np.array_equal(output(code=toolchain.link(objects).code), right)
    assert native_calls and "gemm" not in native_calls


@needs_twins
def test_a_kernel_that_understates_an_operand_gets_no_twin(native_calls):
    gemm = kernels.gemm("fp16").without_source()

    def understated(step):
        is_gemm = isinstance(step, Calls) and step.kernel.name == gemm.name
        return evolve(step, kernel=evolve(gemm, writes={"out": "8"})) if is_gemm else step

    program = model().package.program
    blocks = tuple(evolve(block, steps=tuple(map(understated, block.steps))) for block in program.blocks)
    output(program=evolve(program, blocks=blocks))
    assert native_calls and "gemm" not in native_calls


@needs_twins
def test_a_twin_that_disagrees_is_an_error(native_calls, monkeypatch):
    library = native._build(settings.instruction_sets()[0])
    swapped = {name: library["add_mt" if name == "bias_gelu_mt" else name] for name in NAMES}
    monkeypatch.setattr(native, "_build", lambda _: swapped)
    with pytest.raises(
        BuildError, match=r"disagrees with the kernel bias_gelu_mt of .*IPUBUILD_SIM_CPU=wasm"
    ):
        output()


@needs_twins
def test_twins_that_cannot_be_loaded_leave_the_work_to_the_sandbox(native_calls, monkeypatch):
    def refuse(path):
        raise OSError(f"{path}: failed to map segment from shared object")

    monkeypatch.setenv("IPUBUILD_SIM_THREADS", "1")
    monkeypatch.setattr(native, "_build", native._build.__wrapped__)
    monkeypatch.setattr(ctypes, "CDLL", refuse)
    with pytest.warns(UserWarning, match="no native kernels.*failed to map"):
        assert model().cosine() > 0.999
    assert not native_calls
