"""Builds kernels with the pinned Zig toolchain, in a folder that holds only what was declared."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

from attrs import frozen
from blake3 import blake3

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.calls import KERNEL_MEMORY, Kernel
from ipubuild.ipu.chip.chip import ELEMENT, FETCH_AHEAD, ceil_div

_WEBASSEMBLY = ["-target", "wasm32-unknown-unknown", "-msimd128", "-mbulk-memory"]
_FLAGS = ["-O2", "-g0", "-ffreestanding", "-nostdinc", "-ffp-contract=off", "-fno-math-errno"]
_FLAGS += ["-flax-vector-conversions=integer"]  # A comparison's mask must not pass for floats.
_NO_KERNELS = b"\0asm\1\0\0\0" + b"\2\x0f\1\3env\6memory\2\0\0"  # A module that only imports its memory.


@frozen
class Compiled:
    """`digest` is that of the kernel linked alone, which has none of the object's names."""

    content: bytes
    digest: str
    values: tuple[str, ...]


@frozen
class Linked:
    code: bytes
    code_elements: int
    digests: dict[str, str]
    generated: dict[str, tuple[str, ...]]


def compile_kernel(kernel: Kernel, sources: dict[str, bytes]) -> Compiled:
    assert kernel.source
    content = wasm_object(kernel, sources)
    return Compiled(content, blake3(wasm_module({"kernel": content})).hexdigest(), kernel.source.values)


def link(objects: dict[str, Compiled]) -> Linked:
    code = wasm_module({name: compiled.content for name, compiled in objects.items()})
    digests = {name: compiled.digest for name, compiled in objects.items()}
    generated = {name: compiled.values for name, compiled in objects.items() if compiled.values}
    return Linked(code, ceil_div(len(code) + FETCH_AHEAD, ELEMENT), digests, generated)


def wasm_object(kernel: Kernel, sources: Mapping[str, bytes]) -> bytes:
    assert kernel.source
    return clang([*_WEBASSEMBLY, *defines(kernel), kernel.source.file], sources)


def wasm_module(objects: Mapping[str, bytes]) -> bytes:
    """One WebAssembly module that imports its memory and exports every kernel."""
    if not (files := {f"{name}.o": objects[name] for name in sorted(objects)}):
        return _NO_KERNELS
    options = ["--no-entry", "--import-memory", "--strip-all", "--stack-first"]
    return zig(["wasm-ld", *options, f"-zstack-size={KERNEL_MEMORY // 2}", *files], files)


def defines(kernel: Kernel) -> list[str]:
    """The options that make a source file into this kernel."""
    assert kernel.source
    macros = {"NAME": f"kernel_{kernel.name}", "FIELDS": _fields(kernel), **dict(kernel.source.macros)}
    macros |= {} if kernel.keeps_padding else {"CLEARED": kernel.writes[0][0]}
    if values := kernel.source.values:
        lines = " ".join(f"Floats value{index} = ({text});" for index, text in enumerate(values))
        macros["EXPRESSION"] = f"({{ {lines} value{len(values) - 1}; }})"
    return [f"-D{name}={' '.join(text.split())}" for name, text in macros.items()]


def clang(arguments: Sequence[str], files: Mapping[str, bytes]) -> bytes:
    """Compiles an object file. `zig cc` would take twice as long, in keeping a cache."""
    headers = str(resources.files("ziglang") / "lib/include")
    return zig(["clang", *_FLAGS, "-isystem", headers, "-c", *arguments], files)


def zig(arguments: Sequence[str], files: Mapping[str, bytes]) -> bytes:
    """Runs one of Zig's tools, and gives the file that it makes."""
    with tempfile.TemporaryDirectory(prefix="ipubuild-zig-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        command = [str(resources.files("ziglang") / "zig"), *arguments, "-o", "result.o"]
        done = subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True)
        if done.returncode:
            raise BuildError(f"zig {arguments[0]} failed:\n{done.stderr}")
        return Path(folder, "result.o").read_bytes()


def _fields(kernel: Kernel) -> str:
    """The members of the call record, in C."""
    spare = [f"spare{slot}" for slot in range(len(kernel.operands), kernel.slots[0])]
    addresses = [f"byte *{name};" for name in (*kernel.operands, *spare)]
    numbers = [f"{'float' if kind == 'float' else 'int32_t'} {name};" for name, kind in kernel.arguments]
    return " ".join([*addresses, *numbers])
