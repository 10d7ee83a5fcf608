"""Native code gives the bits of the WebAssembly that it stands for, and stands for nothing else."""

import functools

import numpy as np
import pytest
from attrs import evolve
from compiling import _code, _object, compiled, planned

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import chip, formulas, kernels
from ipubuild.ipu.chip.calls import DOWN, KERNEL_MEMORY, LOADS, MATRIX, TILED
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.graph.ir import Tensor
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.kernels import catalogue, toolchain
from ipubuild.ipu.kernels.sources import sources_of
from ipubuild.ipu.models.architectures import operators
from ipubuild.ipu.models.inputs import seeds
from ipubuild.ipu.package.program import Calls
from ipubuild.ipu.sim import native, settings, x86
from ipubuild.ipu.sim.calls import CallStep
from ipubuild.ipu.sim.device import Device
from ipubuild.ipu.sim.dispatch import Dispatch
from ipubuild.ipu.sim.sandbox import Overflow, Sandbox
from ipubuild.ipu.sim.simulate import Simulator
from ipubuild.ipu.sim.work import run_in_sandbox

pytestmark = pytest.mark.skipif(not settings.instruction_sets(), reason="this processor has no native code")
CALLS, FIRST, SPACING = 48, 0x60000, 0x10000
FUNCTIONS = """
    natural_exp({0}) sigmoid({0}) natural_log({0}) log_one_plus({0}) sine({0},0.5) hyperbolic_tangent({0})
    error_function({0}) exact_gelu({0}) tanh_gelu({0}) power({0},{1}) square_root({0}) rounded_down({0})
    maximum({0},{1}) minimum({0},{1}) {0}/{1}
""".split()  # noqa: SIM905


def generated(name, forms, result):
    loads = [f"{LOADS[form]}(x{index})" for index, form in enumerate(forms)]
    return kernels.elementwise(name, forms, ["number0"], [*loads, "NUMBER(number0)", result])


def samples():
    """Every file, every switch and every way to load an operand, and each function in a column of its own."""
    names = """copy zero cast sum merge finish transpose transpose_fp32 gemm gemm_fp8 gemm_unchecked softmax
        softmax_fp8_masked_by_row_causal softmax_masked_padded_fp32_2 layernorm rmsnorm_parts_fp32_b moments
        statistics_fp32_1 row_softmax_fp32 row_softmax_parts reduce_fp32 reduce_maximum stack_maximum
        stack_fp32"""
    written = {kernel.name: kernel for kernel in catalogue.written()}
    picked = "value1"
    for index, text in enumerate(FUNCTIONS):
        picked = f"choose(which == {index}, {text.format('value0', 'value1')}, {picked})"
    picked = f"({{ Ints which = (Ints){{EACH_LANE()}} + column & 15; {picked}; }})"
    every_load = generated("loads", [*LOADS], " + ".join(f"value{index}" for index in range(len(LOADS) + 1)))
    functions = kernels.in_fp32(generated("functions", [MATRIX, MATRIX], picked), ["x1", "out"])
    fp32_loads = kernels.in_fp32(every_load, ["x0", "x1", "x2", "x3"])
    return [*map(written.get, names.split()), every_load, fp32_loads, functions]


@functools.cache
def model(precision="fp16"):
    builder = GraphBuilder()
    x = builder.input("x", (1, 32, 64))
    weight = builder.parameter("weight", (64, 64), Tensor("weight", (64, 64)))
    y = builder.gelu("gelu", builder.gemm("up", x, weight))
    return compiled(builder.finish(builder.attention("attention", y, y, y, heads=2)), 8, precision)


def output(**changes):
    """The model's, with these changes to its package."""
    return evolve(model(), package=evolve(model().package, **changes)).run()["attention"]


@pytest.fixture
def native_calls(monkeypatch):
    """Turns native code on, and has the name of each kernel that then runs in it."""
    monkeypatch.setenv("IPUBUILD_SIM_CPU", settings.instruction_sets()[0])
    names, checked = set(), Dispatch._checked

    def noting(dispatch, work, *rest):
        names.add(work.subject.split()[2])
        checked(dispatch, work, *rest)

    monkeypatch.setattr(Dispatch, "_checked", noting)
    return names


def random_calls(kernel, random):
    """Of all sizes up to a few panels, so that most have padding and a last short block."""
    ranges = {"size": (1, 70), "scale": (-16, 2 if kernel.kind == "gemm" else 16), "integer": (0, 2)}
    own = {
        "count": (1, 6),
        "parts": (1, 4),
        "first_row": (0, 30),
        "x5_rows": (70, 90),
        "x6_columns": (100, 200),
    }
    own |= {"x_stride": (0, 99), "out_stride": (70, 99)}
    columns = [
        random.uniform(0.1, 2, CALLS).astype(np.float32).view(np.int32)
        if kind == "float"
        else random.integers(*own.get(name, ranges[kind]), CALLS)
        for name, kind in kernel.arguments
    ]
    operands = len(kernel.operands)
    for arguments in np.transpose(columns)[:, None]:
        assert max(formulas.extents(kernel, arguments)) < SPACING * 2 - 64
        addresses = FIRST + SPACING * np.arange(operands) + 8 * random.integers(8, size=(1, operands))
        yield Calls("site", kernel, (0,) * operands, np.zeros(1, int), addresses, arguments)


@functools.cache
def random_tiles(is_f143):
    """A tile holds any bits, or ordinary numbers, or those with a few that are not, or just zeros."""
    size, random = chip.TILE_BYTES // 2, np.random.default_rng(0)
    halves = (random.standard_normal((4, size), np.float32) * 3).astype("<f2").view("<u2")
    halves[0] = random.integers(1 << 16, size=size)
    if is_f143:
        halves[1:].view("u1")[halves[1:].view("u1") == 0x80] = 0
    odd = [0, 0x8000, 1, 0x83FF, 0x7BFF, 0x7C00, 0xFC00, 0x7E00, 0xFF80]
    halves[2, random.integers(size, size=size // 300)] = random.choice(odd, size // 300)
    halves[3] = random.choice(odd[:2], size) & (0 if is_f143 else 0xFFFF)
    return [halves[index].view("u1") for index in np.resize([0, 1, 2, 1, 3, 1], CALLS)]


@pytest.mark.parametrize("kernel", samples(), ids=lambda kernel: kernel.name)
def test_native_code_leaves_every_byte_as_the_webassembly_does(kernel, monkeypatch):
    monkeypatch.setattr(Dispatch, "_sample", lambda *_: (-1, 0))  # Native code alone must find an overflow.
    sandbox = Sandbox(_code(frozenset([kernel])).code, 1, 1 << 16, settings.Settings("wasm", 1, 60))
    tile, libraries = sandbox.bytes[KERNEL_MEMORY:][: chip.TILE_BYTES], []
    for cpu in settings.instruction_sets():
        if kernel.name == "gemm_fp8" or cpu != "avx512bf16":  # No other kernel has a use for BF16.
            built = native._built(frozenset([kernel]), cpu)[0]
            functions = {evolve(kernel, cycles=""): built[f"kernel_{kernel.name}"]}
            libraries.append(native.Library(built.work, built.move, functions))

    def after(run, before):
        tile[:] = before
        try:
            run()
        except Overflow:
            return None
        return tile.tobytes()

    tiles, changed = random_tiles(kernel.name == "gemm_fp8"), 0
    for calls, before in zip(random_calls(kernel, np.random.default_rng(0)), tiles, strict=True):
        rounds = [(CallStep(sandbox, calls), 0)]
        right = after(functools.partial(run_in_sandbox, sandbox, rounds), before)
        for library in libraries:
            assert rounds[0][0].function(library)
            is_same = after(Dispatch(sandbox, library, rounds).run, before) == right
            assert is_same, calls.arguments
        changed += right not in (None, before.tobytes())
    assert changed > CALLS / 6


def test_every_kernel_of_every_operator_has_an_installed_source():
    for precision in "fp16", "fp8":
        for kernel in expand(planned(operators.graph(), 16, precision).mid).kernels.values():
            found = catalogue.installed(kernel.without_source(), kernel.source.values)
            assert found and toolchain.defines(found) == toolchain.defines(kernel), kernel.name
            assert found.source.file == kernel.source.file


@pytest.mark.parametrize(
    "text",
    [
        "load_halves(call->x0)",
        "load_halves(value0)",
        "*(&value0 + 99)",
        "value0[99]",
        "({ row = 99; value0; })",
        "value0); row = (99",
        "value0 + 1 / 0",
        "(value0 > 0) / (value0 > 1)",
        "value0 + row",
        "value2",
        "MATRIX(out)",
        "PARTIALS(x0)",
        "value0 # anything",
        "value0 // 2",
        "-" * 399 + "x",
    ],
    ids=lambda text: text[:30],
)
def test_no_c_from_a_package_but_arithmetic_is_built(text):
    kernel = generated("any", [MATRIX], "choose(value0 < -1.f, sine(value0, 0.5), 2 * value1)")
    assert catalogue.installed(kernel, kernel.source.values)
    assert catalogue.installed(kernel, [*kernel.source.values[:-1], text]) is None


@pytest.mark.parametrize("wrong", [(5, 9, 3), (6, 8, 3), (6, 9, 4), (6, 9, -1)])
def test_a_call_that_reads_past_an_operands_rows_stays_in_the_sandbox(wrong):
    kernel = kernels.elementwise("any", [TILED, DOWN], [], [])
    assert catalogue.has_rows(kernel, np.array([[6, 16, 6, 9, 3]]))
    assert not catalogue.has_rows(kernel, np.array([[6, 16, *wrong]]))


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_neither_the_processor_nor_the_threads_change_a_bit(precision, monkeypatch):
    outputs = set()
    monkeypatch.setattr("ipubuild.ipu.sim.threads._THREAD_BYTES", 1)
    monkeypatch.setattr("ipubuild.ipu.sim.dispatch._TASK_BYTES", 1)
    for cpu in "wasm", "baseline", *settings.instruction_sets():
        for threads in "1", "2", "5":
            monkeypatch.setenv("IPUBUILD_SIM_CPU", cpu)
            monkeypatch.setenv("IPUBUILD_SIM_THREADS", threads)
            outputs.add(model(precision).run()["attention"].tobytes())
    assert len(outputs) == 1 and model(precision).cosine() > 0.99


def test_native_code_is_built_once_the_runs_repay_it(native_calls, monkeypatch):
    package, inputs = model().package, seeds.inputs(model().graph, 0)
    assert native.runs_that_repay(package.program, "auto") > 100
    assert native.runs_that_repay(package.program, "wasm") == float("inf")
    monkeypatch.setattr(native, "runs_that_repay", lambda *_: 2.5)
    device, so_far = Device(package), []
    for _ in range(3):
        device.run(inputs)
        so_far.append(native_calls == {*package.kernels})
    assert so_far == [False, False, True]
    native_calls.clear()
    next(Simulator(package).run([inputs] * 3))
    assert native_calls


@pytest.mark.parametrize(
    "old, new",
    [(b"2 * call->scale", b"2 * call->scale + 1"), (b"sum + x * y", b"sum - x * y")],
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
    assert native_calls == {*objects} - {"gemm"}


def test_a_kernel_that_the_package_misstates_stays_in_the_sandbox(native_calls):
    right = output()
    native_calls.clear()
    misstated = {name: (*values, "splat(0)") for name, values in model().package.generated.items()}
    assert np.array_equal(output(generated=misstated), right)
    assert native_calls == {*model().package.kernels} - {"gelu"}


def test_a_kernel_that_understates_an_operand_has_no_installed_source():
    for kernel in kernels.gemm("fp16"), generated("any", [MATRIX], "value0"):
        assert catalogue.installed(kernel, kernel.source.values)
        assert catalogue.installed(evolve(kernel, writes={"out": "8"}), kernel.source.values) is None


def test_native_code_that_disagrees_is_an_error(native_calls, monkeypatch):
    monkeypatch.setattr(native, "_built", native._built.__wrapped__)
    monkeypatch.setattr(x86, "TARGET", x86.TARGET.replace("fma(x, y, sum)", "fma(-x, y, sum)"))
    with pytest.raises(BuildError, match=r"disagrees with the kernel gemm of .*IPUBUILD_SIM_CPU=wasm"):
        output()


def test_native_code_that_cannot_be_loaded_leaves_the_work_to_the_sandbox(native_calls, monkeypatch):
    def refuse(*_):
        raise OSError("failed to map segment from shared object")

    monkeypatch.setattr(native, "_built", refuse)
    with pytest.warns(UserWarning, match="no native code.*failed to map"):
        assert model().cosine() > 0.999
    assert not native_calls
