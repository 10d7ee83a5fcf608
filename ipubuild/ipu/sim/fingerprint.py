"""Identifies a kernel by its WebAssembly, wherever the linker put it among the others."""

import io
import re

from blake3 import blake3

_EXPORTS, _CODE, _FUNCTION = 7, 10, 0  # Two kinds of section, and a kind of export.
_CALL = re.compile(rb"\x10([\x80-\xff]{4}\x00)")  # The linker pads a call's target to five bytes.


def fingerprints(module: bytes) -> dict[str, str]:
    """For each exported function, a digest of its code and of all that it calls.

    wasmtime must have loaded the module, with no function among its imports.
    """
    stream, sections = io.BytesIO(module[8:]), {}
    while kind := stream.read(1):
        sections[kind[0]] = io.BytesIO(_sized(stream))
    if not {_EXPORTS, _CODE} <= sections.keys():
        return {}
    code, exports = sections[_CODE], sections[_EXPORTS]
    bodies = [_sized(code) for _ in range(_number(code))]
    listed = [(_sized(exports), _number(exports), _number(exports)) for _ in range(_number(exports))]
    return {name.decode(): _digest(bodies, index) for name, kind, index in listed if kind == _FUNCTION}


def _digest(bodies: list[bytes], entry: int) -> str:
    """Functions are renumbered in the order in which they are first called."""
    reached = [entry]

    def renumbered(call: re.Match[bytes]) -> bytes:
        target = _number(io.BytesIO(call[1]))
        if target >= len(bodies):  # These bytes only look like a call.
            return call[0]
        if target not in reached:
            reached.append(target)
        return b"\x10" + reached.index(target).to_bytes(5, "little")

    digest = blake3()
    for function in reached:
        digest.update(blake3(_CALL.sub(renumbered, bodies[function])).digest())
    return digest.hexdigest(16)


def _sized(stream: io.BytesIO) -> bytes:
    return stream.read(_number(stream))


def _number(stream: io.BytesIO) -> int:
    """An unsigned LEB128."""
    byte = stream.read(1)[0]
    return byte if byte < 0x80 else byte & 0x7F | _number(stream) << 7
