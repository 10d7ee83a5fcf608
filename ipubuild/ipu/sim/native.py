"""Builds native code from the installed sources, for each kernel whose WebAssembly they reproduce."""

import ctypes
import functools
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from attrs import evolve, frozen

from ipubuild.core.errors import BuildError
from ipubuild.core.host import cores
from ipubuild.ipu.chip import formulas
from ipubuild.ipu.chip.calls import Kernel
from ipubuild.ipu.chip.chip import TILE_BYTES
from ipubuild.ipu.kernels import catalogue, toolchain
from ipubuild.ipu.kernels.sources import sources_of
from ipubuild.ipu.package.program import Calls, Package, Program
from ipubuild.ipu.sim import x86
from ipubuild.ipu.sim.fingerprint import fingerprints
from ipubuild.ipu.sim.settings import FEATURES, fastest_instruction_set, instruction_sets

# Times, in the multiply-adds that the sandbox does meanwhile.
_BUILD = 6e8  # For each kernel.
_STEP = 5e5
_BYTE = 4


@frozen
class Library:
    """`kernels` has a function for each of the package's kernels that has native code, less its price."""

    work: Callable[..., int]
    move: Callable[..., int]
    kernels: Mapping[Kernel, Callable[..., int]]

    def function(self, kernel: Kernel) -> Callable[..., int] | None:
        return self.kernels.get(evolve(kernel, cycles=""))


def runs_that_repay(program: Program, cpu: str) -> float:
    """How many runs in the sandbox take as long as building native code, unless `cpu` settles the matter."""
    if cpu in FEATURES:
        return 0
    if cpu != "auto" or sys.platform != "linux" or not instruction_sets():
        return float("inf")
    work = sum(block.count * _work(step) for block in program.blocks for step in block.steps)
    return _BUILD * (2 + len(_described(program))) / work


def build(package: Package, cpu: str) -> tuple[ctypes.CDLL, dict[str, str]]:
    """Native code for the kernels that have installed sources, and the fingerprints of their WebAssembly.

    A process keeps what it has built. Nothing stays on disk.
    """
    installed = frozenset(_installed(package).values())
    return _built(installed, cpu if cpu in FEATURES else fastest_instruction_set())


def library_for(package: Package, cpu: str) -> Library | None:
    """wasmtime must have loaded the package's code."""
    try:
        library, reproduced = build(package, cpu)
    except (OSError, RuntimeError, BuildError) as error:
        warnings.warn(f"The simulator has no native code, so it runs slower: {error!s:.300}", stacklevel=1)
        return None
    packaged = fingerprints(package.code)
    names = {kernel: f"kernel_{kernel.name}" for kernel in _installed(package)}
    functions = {
        each: library[name] for each, name in names.items() if packaged.get(name) == reproduced[name]
    }
    return Library(library.work, library.move, functions)


def _installed(package: Package) -> dict[Kernel, Kernel]:
    """Each of the package's descriptions that has an installed source, and that with its source."""
    named = {kernel.name: kernel for kernel in _described(package.program)}
    found = {each: catalogue.installed(each, package.generated.get(name, ())) for name, each in named.items()}
    return {each: own for each, own in found.items() if own}


@functools.cache
def _built(kernels: frozenset[Kernel], instructions: str) -> tuple[ctypes.CDLL, dict[str, str]]:
    """Their native code, and the fingerprints of their WebAssembly."""
    with ThreadPoolExecutor(cores()) as pool:
        native = {f"kernel_{each.name}.o": pool.submit(_native, each, instructions) for each in kernels}
        native["runner.o"] = pool.submit(_compiled, x86.RUNNER, instructions, [], {})
        wasm = {each.name: pool.submit(toolchain.wasm_object, each, _sources(each)) for each in kernels}
        objects = {name: each.result() for name, each in native.items()}
        linked = toolchain.zig(["ld.lld", "-shared", *objects], objects)
        module = toolchain.wasm_module({name: each.result() for name, each in wasm.items()})
    with tempfile.TemporaryDirectory(prefix="ipubuild-native-") as folder:
        Path(folder, "kernels.so").write_bytes(linked)
        return ctypes.CDLL(str(Path(folder, "kernels.so"))), fingerprints(module)


def _native(kernel: Kernel, instructions: str) -> bytes:
    assert kernel.source
    operands, arguments = kernel.slots
    options = [*toolchain.defines(kernel), f"-DOPERANDS={operands}", f"-DARGUMENTS={arguments}"]
    options += [f"-DLANES={16 if 'avx512f' in FEATURES[instructions] else 8}", f"-DTILE_BYTES={TILE_BYTES}"]
    headers = _sources(kernel) | {"target.h": x86.TARGET.encode()}
    return _compiled(f'#include "{kernel.source.file}"\n{x86.CALLS}', instructions, options, headers)


def _compiled(text: str, instructions: str, options: list[str], headers: dict[str, bytes]) -> bytes:
    features = [f"-m{name.replace('fma3', 'fma')}" for name in FEATURES[instructions]]
    target = [
        "-target",
        "x86_64-linux",
        *features,
        "-fPIC",
        "-fno-strict-aliasing",
        "-fstack-clash-protection",
    ]
    return toolchain.clang([*target, *options, "native.c"], headers | {"native.c": text.encode()})


def _sources(kernel: Kernel) -> dict[str, bytes]:
    assert kernel.source
    return sources_of(kernel.source.file)


def _described(program: Program) -> set[Kernel]:
    return {evolve(step.kernel, cycles="") for step in program.steps if isinstance(step, Calls)}


def _work(step: object) -> float:
    if not isinstance(step, Calls):
        return _STEP
    operands = sum(each.sum(dtype=float) for each in formulas.extents(step.kernel, step.arguments))
    products = step.arguments[:, :3].prod(axis=1, dtype=float).sum() if step.kernel.kind == "gemm" else 0
    return float(_STEP + _BYTE * operands + products)
