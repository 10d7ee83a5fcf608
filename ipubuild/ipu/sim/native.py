"""Builds native twins of the kernels that take the most time, and finds the steps that may use them."""

import ctypes
import functools
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import ziglang

from ipubuild.ipu.chip import kernels
from ipubuild.ipu.chip.calls import DOWN, MATRIX, PARTIALS, ROW, TILED, Kernel
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.package.program import Calls, Package, Program
from ipubuild.ipu.sim.fingerprint import fingerprints
from ipubuild.ipu.sim.settings import FEATURES, instruction_sets
from ipubuild.ipu.sim.twins import SCRATCH_BYTES, SOURCE

Twin = Callable[[Ints, Ints, int], int]
"""It takes the sandbox's memory, rows of calls and its thread's number, and says how many calls it made."""


# The fingerprint of the WebAssembly that each twin matches. Any other code runs in the sandbox.
KNOWN = {
    "37d655401d266b839eed400869f31bef": kernels.gemm("fp16"),
    "e02ef2a1f8b2f9a197edc57fc599c9e1": kernels.gemm("fp8"),
    "8999342aac3710768a189f7874a5c028": kernels.SUM,
    "23a6612e6d59a3e1d75d006577d52c5c": kernels.CAST,
    "787a419dfd81a66432ad8a831a2d1053": kernels.softmax("fp16"),
    "bde23ba74ad958c62fe5114dd830587b": kernels.softmax("fp8"),
    "2b2dc602f2e64b2752a1ec12946f6fc0": kernels.elementwise("add", [MATRIX, MATRIX]),
    "34919ac692e287483e0a52d1bcdc2ee6": kernels.elementwise("add_mr", [MATRIX, ROW]),
    "432e1e72616bea92b0a1d3b0db97aead": kernels.elementwise("bias_gelu_mr", [MATRIX, ROW]),
    "ca7611c9f93d5256451dfbd5f09dbea4": kernels.elementwise("add_mt", [MATRIX, TILED]),
    "1ff27cea38242b638747723c1e5ca5de": kernels.elementwise("bias_gelu_mt", [MATRIX, TILED]),
    "11a5ff1896da3288be728825ce4407a0": kernels.elementwise("add_pt", [PARTIALS, TILED]),
    "04e86c6515e739ddba3b42f78ba229bf": kernels.elementwise("add_pd", [PARTIALS, DOWN]),
    "3eabf4aec3f0660d563c34420446bd8c": kernels.elementwise("add_add_54dbd9", [MATRIX, ROW, MATRIX]),
    "7aa9f5ab5887173150abea22c3f31a9a": kernels.elementwise("add_add_70053d", [PARTIALS, ROW, MATRIX]),
    "fdae8d199e5de37e514d54da98a3240d": kernels.elementwise("add_add_b5a455", [PARTIALS, TILED, MATRIX]),
    "a555a1cae6975b07b31d9c912896a74d": kernels.elementwise(
        "bias_gelu_subtract_e259b2", [PARTIALS, TILED, TILED]
    ),
}
_WORTHWHILE = 10**9  # The sandbox does this many multiply-adds in about the time that the build takes.


def library_for(program: Program, cpu: str) -> ctypes.CDLL | None:
    """The twins, if `cpu` asks for them or the program has enough work to repay building them."""
    if cpu == "auto" and sys.platform == "linux" and _multiply_adds(program) >= _WORTHWHILE:
        cpu = next(iter(instruction_sets()), "wasm")
    return _build(cpu) if cpu in FEATURES else None


def twins(package: Package, library: ctypes.CDLL, threads: int) -> dict[Kernel, Twin]:
    """A twin trusts `check` to have bounded its operands, so the package must describe them as we do."""
    found, scratch = fingerprints(package.code), np.empty((threads, SCRATCH_BYTES), np.uint8)
    matched: dict[Kernel, Twin] = {}
    for kernel in {step.kernel for step in package.program.steps if isinstance(step, Calls)}:
        own = KNOWN.get(found.get(f"kernel_{kernel.name}", ""))
        if own and (own.reads, own.writes, own.arguments) == (kernel.reads, kernel.writes, kernel.arguments):
            matched[kernel] = functools.partial(_call, library[own.name], scratch)
    return matched


@functools.cache
def _build(instructions: str) -> ctypes.CDLL | None:
    """Builds and loads the twins, once in a process. Nothing stays on disk."""
    features = "+".join(FEATURES[instructions]).replace("fma3", "fma")
    command = [str(Path(ziglang.__file__).with_name("zig")), "cc", "-target", "x86_64-linux-none"]
    command += [f"-mcpu=x86_64+{features}", "-O2", "-g0", "-fPIC", "-shared", "-nostdlib", "-fno-builtin"]
    command += ["-fno-stack-protector", "-ffp-contract=off", "twins.c", "-o", "twins.so"]
    try:
        with tempfile.TemporaryDirectory(prefix="ipubuild-twins-") as folder:
            Path(folder, "twins.c").write_text(SOURCE)
            caches = dict.fromkeys(["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"], folder)
            subprocess.run(command, cwd=folder, env=caches, capture_output=True, check=True)
            return ctypes.CDLL(str(Path(folder, "twins.so")))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error if isinstance(error, OSError) else f"zig exited with {error.returncode}"
        warnings.warn(f"The simulator has no native kernels, so it runs slower: {reason}", stacklevel=1)
        return None


def _call(function: Callable[..., int], scratch: Ints, memory: Ints, rows: Ints, thread: int) -> int:
    return function(memory.ctypes, rows.ctypes, len(rows), scratch[thread].ctypes)


def _multiply_adds(program: Program) -> float:
    return sum(
        block.count * step.arguments[:, :3].prod(axis=1, dtype=float).sum()
        for block in program.blocks
        for step in block.steps
        if isinstance(step, Calls) and step.kernel.kind == "gemm"
    )
