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
    "e17afabcf7eccee22f92f7a2e59f7f02": kernels.gemm("fp16"),
    "5f5b1c9ab0fb207a6a5529038f698567": kernels.gemm("fp8"),
    "37d655401d266b839eed400869f31bef": kernels.gemm("fp16", unchecked=True),
    "c294e5caca300726ef67e7daf8bd63ee": kernels.SUM,
    "23a6612e6d59a3e1d75d006577d52c5c": kernels.CAST,
    "5438cc601f37d50636762e63d7be340a": kernels.softmax("fp16"),
    "841c2229914d2a703fbf29153bb09b9b": kernels.softmax("fp8"),
    "271fd9431fb16c3945dd1082829670e9": kernels.elementwise("add", [MATRIX, MATRIX]),
    "06e9207c1863fb57a78965ce9e1f151a": kernels.elementwise("add_mr", [MATRIX, ROW]),
    "82c040df1a7d1c57d411d525bf76d9aa": kernels.elementwise("bias_gelu_mr", [MATRIX, ROW]),
    "15f6b7ba25f8b79d972d5d04eba0778e": kernels.elementwise("add_mt", [MATRIX, TILED]),
    "fd6b4057c2e288ab70c3ab9aff67f81c": kernels.elementwise("bias_gelu_mt", [MATRIX, TILED]),
    "d1d16bd35cc1b2eca55fef725111ff92": kernels.elementwise("add_pt", [PARTIALS, TILED]),
    "8e1b834b41c4fecc60fa7c0c37599ec9": kernels.elementwise("add_pd", [PARTIALS, DOWN]),
    "a745ef442d3ea86d7ea2c6cd2634b355": kernels.elementwise("add_add_54dbd9", [MATRIX, ROW, MATRIX]),
    "c584aeb95d320affcabe1182b685f30a": kernels.elementwise("add_add_70053d", [PARTIALS, ROW, MATRIX]),
    "d1cb222e702fb0004a23a079b1325d1d": kernels.elementwise("add_add_b5a455", [PARTIALS, TILED, MATRIX]),
    "329f07fb2da8a9b1bfbd049eda8c03e3": kernels.elementwise(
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
