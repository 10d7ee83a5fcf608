"""Damages a package at random, and takes the result through all that reads one.

Checksums stop an accident at the door. So most mutants are sealed again, as a faulty writer would seal them.
"""

import json
import random
import tracemalloc

import numpy as np
from attrs import evolve
from blake3 import blake3

from ipubuild.core import codec
from ipubuild.core.codec import ALIGNMENT
from ipubuild.core.errors import BuildError
from ipubuild.ipu.charts import device as report
from ipubuild.ipu.models.inputs.preparation import for_inputs
from ipubuild.ipu.package.file import HEADER, MAGIC, VERSION, Index, Section
from ipubuild.ipu.package.read import read
from ipubuild.ipu.package.summary import describe
from ipubuild.ipu.package.write import write
from ipubuild.ipu.sim.device import Device

MAX_ALLOCATION = 64 * 2**20
NUMBERS = [0, 1, -1, 2, 3, 8, 63, 64, 1472, 2**15 - 1, 2**16, 2**20, 2**24 - 8, 2**30 - 1, 2**31 - 1]
ODDITIES = [None, True, 1.5, float("nan"), -(2**31), 2**63, 10**400, "", "\ud800", "\n"]
ODDITIES += [[], {}, [[]], [-1], [2**40] * 2]
WORDS = ["|O", "<f4", ">i4", "<i8", "<u4", "<i2", "<i4", "|b1", "V0", "(9999,9999)i4", "i4,i4", "U1", "M8"]
WORDS += ["Calls", "Phase", "Port", "input", "output", "gemm", "copy", "softmax", "merge", "zero", "fp8"]


def save(package, file):
    """Writes a package from memory, with good checksums."""
    program = codec.encode(package.program)
    blobs = {name: blob.tobytes() for name, blob in sorted(package.weights.items())}
    sections = {name: _section(blob) for name, blob in blobs.items()}
    described = package.preparation, package.kernels, package.operations, package.generated
    head = write(_section(program), package.code, sections, *described)
    file.unlink(missing_ok=True)
    file.write_bytes(b"".join([head, program, *blobs.values()]))
    return file


def _section(blob):
    return Section(blake3(blob).hexdigest(), len(blob))


def torn(data, chance):
    """What a disk or a transfer might do. It always differs from `data`."""
    at = chance.randrange(chance.choice([HEADER.size, HEADER.unpack_from(data)[2], len(data)]))
    flipped = bytes([data[at] ^ 1 << chance.randrange(8)])
    return chance.choice(
        [data[:at], data[:at] + flipped + data[at + 1 :], data[:at] + data[at + 1 :], data + flipped]
    )


def resealed(data, chance):
    start = HEADER.size + HEADER.unpack_from(data)[2]
    index = codec.decode(data[HEADER.size : start], Index)
    program, weights = data[start : start + index.program.size], data[start + index.program.size :]
    if chance.random() < 0.15:
        head = _mutated(data[HEADER.size : start], chance)
    else:
        program = _mutated(program, chance)
        head = codec.encode(evolve(index, program=_section(program)))
    return HEADER.pack(MAGIC, VERSION, len(head), blake3(head).digest()) + head + program + weights


def _mutated(encoded, chance):
    text = encoded[: encoded.index(b"\0")]
    tree, arrays = json.loads(text), bytearray(encoded[len(text) + _padding(text) :])
    slots = list(_slots(tree))
    if b"_array" in text and chance.random() < 0.4:
        holder, key = chance.choice([slot for slot in slots if slot[1] == "_array"])
        column = np.frombuffer(arrays, holder[key], int(np.prod(holder["shape"])), holder["_at"])
        row = chance.choice([chance.randrange(len(column)), slice(None)])
        column[row] = np.int64(_near(int(column[0]), chance)).astype(column.dtype)
    else:
        kind = chance.choice(sorted({key for _, key in slots if isinstance(key, str)}))
        chosen = [slot for slot in slots if slot[1] == kind] if chance.random() < 0.7 else slots
        _change(*chance.choice(chosen), chance)
    text = json.dumps(tree).encode()
    return text + bytes(_padding(text)) + arrays


def refusal(file, original):
    """Why the package is refused, or None if it runs. Any other exception is a fault in a reader."""
    tracemalloc.start()
    try:
        package = read(file)
        describe(package).encode()
        assert json.loads(json.dumps(report.describe(file)))
        shapes = {each.name: each.shape for each in package.program.host.inputs}
        for_inputs(package.preparation, shapes, str(file))
        device = Device(package)
        if package.code == original.code:  # Other code may run until the time limit.
            assert device.run({name: np.zeros(shape, int) for name, shape in shapes.items()})
    except BuildError as error:
        assert len(str(error)) < 1000
        return str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MAX_ALLOCATION, f"{peak:,} bytes were allocated"
    return None


def trials(package, scratch, damage, seeds):
    """Each seed's refusal. A fault is raised with its seed."""
    data, original = package.read_bytes(), read(package)
    for seed in seeds:
        scratch.unlink(missing_ok=True)
        scratch.write_bytes(damage(data, random.Random(seed)))
        try:
            yield refusal(scratch, original)
        except Exception as error:
            error.add_note(f"{damage.__name__} with seed {seed}")
            raise


def _padding(text):
    return ALIGNMENT - len(text) % ALIGNMENT


def _slots(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _slots(tree[key])


def _near(number, chance):
    return chance.choice([chance.choice(NUMBERS), number + chance.choice([-8, -1, 1, 2, 8]), 2 * number])


def _change(holder, key, chance):
    value, draw = holder[key], chance.random()
    if draw < 0.1:
        del holder[key]
    elif draw < 0.4 or not value:
        holder[key] = chance.choice(ODDITIES + NUMBERS)
    elif isinstance(value, list):
        holder[key] = chance.choice([value[1:], value[:-1], value[::-1], value * 2, value[:1]])
    else:
        holder[key] = _near(value, chance) if isinstance(value, int) else chance.choice(WORDS)
