"""Builds kernels with the pinned Zig toolchain, in a folder that holds only what was declared."""

import subprocess
import tempfile
from importlib import resources
from pathlib import Path

from attrs import frozen

from ipubuild.errors import BuildError
from ipubuild.kernels.sources import file_of
from ipubuild.target.calls import KERNEL_MEMORY, Kernel
from ipubuild.target.chip import ELEMENT, FETCH_AHEAD, ceil_div

_FLAGS = ["-O2", "-g0", "-msimd128", "-mbulk-memory", "-ffp-contract=off", "-fno-math-errno"]
_NO_KERNELS = b"\0asm\1\0\0\0" + b"\2\x0f\1\3env\6memory\2\0\0"  # A module that only imports its memory.


@frozen
class Linked:
    code: bytes
    code_elements: int


def compile_kernel(kernel: Kernel, sources: dict[str, bytes]) -> bytes:
    options = {"FP8": kernel.precision == "fp8", "EXACT": kernel.exact, "BIAS": kernel.kind == "bias_gelu"}
    defines = [f"-DNAME=kernel_{kernel.name}", *(f"-D{name}={int(on)}" for name, on in options.items())]
    return _zig(
        ["cc", "-target", "wasm32-freestanding", *_FLAGS, *defines, "-c", file_of(kernel.kind)], sources
    )


def link(objects: dict[str, bytes]) -> Linked:
    """One WebAssembly module that imports its memory and exports every kernel."""
    files = {f"{name}.o": objects[name] for name in sorted(objects)}
    options = [
        "--no-entry",
        "--import-memory",
        "--strip-all",
        "--stack-first",
        f"-zstack-size={KERNEL_MEMORY // 2}",
    ]
    code = _zig(["wasm-ld", *options, *files], files) if files else _NO_KERNELS
    return Linked(code, ceil_div(len(code) + FETCH_AHEAD, ELEMENT))


def _zig(arguments: list[str], files: dict[str, bytes]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ipubuild-zig-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        caches = {
            name: str(Path(folder, "cache")) for name in ("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR")
        }
        command = [str(resources.files("ziglang") / "zig"), *arguments, "-o", "result.o"]
        done = subprocess.run(command, cwd=folder, env=caches, capture_output=True, text=True)
        if done.returncode:
            raise BuildError(f"zig {arguments[0]} failed:\n{done.stderr}")
        return Path(folder, "result.o").read_bytes()
