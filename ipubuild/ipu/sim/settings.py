"""The environment variables that say how the simulator runs. None of them changes a result."""

import math
import os
from contextlib import suppress

from attrs import frozen
from numpy._core._multiarray_umath import __cpu_features__

from ipubuild.core.errors import BuildError
from ipubuild.core.host import cores

# The x86 instruction sets that native kernels are built for, best first, with the features that each needs.
_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
FEATURES = {
    "avx512bf16": (*_AVX512, "avx512bf16"),
    "avx512": _AVX512,
    "avx2": ("avx2", "fma3", "f16c"),
}
_CPUS = ("auto", "wasm", "baseline", *FEATURES)
_DEFAULT_THREADS = 8  # Python hands out the work, and cannot keep many more busy.
_MAX_THREADS = 256


@frozen
class Settings:
    """`timeout` is the seconds that one step may take."""

    cpu: str
    threads: int
    timeout: float


def from_environment() -> Settings:
    cpu = os.environ.get("IPUBUILD_SIM_CPU") or "auto"
    if cpu not in _CPUS:
        raise BuildError(f"IPUBUILD_SIM_CPU is {cpu!r}; it takes one of {', '.join(_CPUS)}.")
    if cpu in FEATURES and cpu not in instruction_sets():
        raise BuildError(f"IPUBUILD_SIM_CPU is {cpu}, which this processor does not have.")
    threads = os.environ.get("IPUBUILD_SIM_THREADS") or str(min(cores(), _DEFAULT_THREADS))
    if threads not in map(str, range(1, _MAX_THREADS + 1)):
        raise BuildError(f"IPUBUILD_SIM_THREADS is {threads!r}; it takes a number from 1 to {_MAX_THREADS}.")
    return Settings(cpu, int(threads), _seconds(os.environ.get("IPUBUILD_SIM_TIMEOUT") or "60"))


def instruction_sets() -> list[str]:
    """Those of FEATURES that this processor has. numpy has also checked that the system allows them."""
    found = {name.lower() for name, is_there in __cpu_features__.items() if is_there}
    return [name for name, needed in FEATURES.items() if found.issuperset(needed)]


def fastest_instruction_set() -> str:
    """BF16 was measured to pay only on AMD's processors. Intel's recent ones are known by their FP16."""
    is_intel = __cpu_features__.get("AVX512FP16")
    return next(name for name in instruction_sets() if not (is_intel and name == "avx512bf16"))


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise BuildError(f"IPUBUILD_SIM_TIMEOUT is {text!r}; it takes a number of seconds above 0.")
