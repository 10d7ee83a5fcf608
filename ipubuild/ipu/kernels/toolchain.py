"""Builds kernels with the pinned Zig toolchain, in a folder that holds only what was declared."""

import subprocess
import tempfile
from importlib import resources
from pathlib import Path

from attrs import frozen
from blake3 import blake3

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.calls import KERNEL_MEMORY, Kernel
from ipubuild.ipu.chip.chip import ELEMENT, FETCH_AHEAD, ceil_div

_FLAGS = ["-O2", "-g0", "-msimd128", "-mbulk-memory", "-ffp-contract=off", "-fno-math-errno"]
_FLAGS += ["-flax-vector-conversions=integer"]  # A comparison's mask must not pass for floats.
_NO_KERNELS = b"\0asm\1\0\0\0" + b"\2\x0f\1\3env\6memory\2\0\0"  # A module that only imports its memory.


@frozen
class Compiled:
    """`digest` is that of the kernel linked alone, which has none of the object's names."""

    content: bytes
    digest: str


@frozen
class Linked:
    code: bytes
    code_elements: int
    digests: dict[str, str]


def compile_kernel(kernel: Kernel, sources: dict[str, bytes]) -> Compiled:
    assert kernel.source
    macros = {"NAME": f"kernel_{kernel.name}", "FIELDS": _fields(kernel), **dict(kernel.source.macros)}
    macros |= {} if kernel.keeps_padding else {"CLEARED": kernel.writes[0][0]}
    defines = [f"-D{name}={' '.join(text.split())}" for name, text in macros.items()]
    content = _zig(
        ["cc", "-target", "wasm32-freestanding", *_FLAGS, *defines, "-c", kernel.source.file], sources
    )
    return Compiled(content, blake3(_module({"kernel.o": content})).hexdigest())


def link(objects: dict[str, Compiled]) -> Linked:
    files = {f"{name}.o": objects[name].content for name in sorted(objects)}
    code = _module(files) if files else _NO_KERNELS
    digests = {name: compiled.digest for name, compiled in objects.items()}
    return Linked(code, ceil_div(len(code) + FETCH_AHEAD, ELEMENT), digests)


def _fields(kernel: Kernel) -> str:
    """The members of the call record, in C."""
    spare = [f"spare{slot}" for slot in range(len(kernel.operands), kernel.slots[0])]
    addresses = [f"byte *{name};" for name in (*kernel.operands, *spare)]
    numbers = [f"{'float' if kind == 'float' else 'int32_t'} {name};" for name, kind in kernel.arguments]
    return " ".join([*addresses, *numbers])


def _module(files: dict[str, bytes]) -> bytes:
    """One WebAssembly module that imports its memory and exports every kernel."""
    options = ["--no-entry", "--import-memory", "--strip-all", "--stack-first"]
    return _zig(["wasm-ld", *options, f"-zstack-size={KERNEL_MEMORY // 2}", *files], files)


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
