"""Reads a package, and refuses one that is damaged or malformed."""

import errno
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from blake3 import blake3

from ipubuild.core import codec
from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.package import version1
from ipubuild.ipu.package.file import HEADER, MAGIC, VERSION, Index, Section
from ipubuild.ipu.package.form import check_blobs, check_form, check_operations
from ipubuild.ipu.package.parallel import on_every_core
from ipubuild.ipu.package.program import Package, Program

T = TypeVar("T")
_MALFORMED = (TypeError, ValueError, AttributeError, LookupError, OverflowError, RecursionError, SyntaxError)


def read(path: Path) -> Package:
    try:
        return _read(Path(path))
    except OSError as error:
        hint = " If `ulimit -v` is set, raise it." * (error.errno == errno.ENOMEM)
        raise BuildError(f"Cannot read {path}: {error.strerror}.{hint}") from None
    except BuildError as error:
        # The complaint may quote any amount of the file.
        raise BuildError(f"{path} is not a usable package: {error!s:.400}") from None


def _read(path: Path) -> Package:
    with path.open("rb") as file:
        header = file.read(HEADER.size)
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise BuildError("it does not start as an .ipupkg file does.")
        data = np.memmap(file, np.uint8, "r")
    _, version, length, digest = HEADER.unpack(header)
    if not 1 <= version <= VERSION:
        raise BuildError(f"it has format version {version}, and this ipubuild reads versions 1 to {VERSION}.")
    if header != HEADER.pack(MAGIC, version, length, digest):
        raise BuildError("its header is damaged.")
    at = HEADER.size + length
    if at > len(data) or blake3(data[HEADER.size : at].data).digest() != digest:
        raise BuildError("its index is cut short or damaged.")
    index = _decoded(data[HEADER.size : at], Index, "index")
    blobs = []
    named = [(f"its weights {name!r} are", section) for name, section in sorted(index.weights.items())]
    subjects, sections = zip(("its program is", index.program), *named, strict=True)
    for section in sections:
        blobs.append(np.asarray(data[at : at + section.size]))
        at += section.size
    on_every_core(_verify, blobs, sections, subjects)
    if at != len(data):
        raise BuildError(f"it has {len(data) - at} bytes past its end.")
    weights = dict(zip(sorted(index.weights), blobs[1:], strict=True))
    program = _decoded(blobs[0], Program, "program", is_version1=version == 1)
    check_form(program)
    check_operations(index.operations)
    check_blobs(program.room().weights, {name: len(blob) for name, blob in weights.items()})
    described = index.preparation, index.kernels, index.operations, index.generated
    return Package(program, index.code, weights, *described, version)


def _verify(blob: Ints, section: Section, subject: str) -> None:
    if len(blob) != section.size or blake3(blob.data).hexdigest() != section.digest:
        raise BuildError(f"{subject} cut short or damaged.")


def _decoded(data: Ints, kind: type[T], name: str, is_version1: bool = False) -> T:
    try:
        plain = codec.decode(data.tobytes(), Any, name)
        return codec.structure(version1.upgraded(plain) if is_version1 else plain, kind, name)
    except _MALFORMED as error:
        raise BuildError(f"its {name} is malformed ({error}).") from None
