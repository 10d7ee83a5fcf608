"""Runs WebAssembly on threads. Its memory holds the kernels' stack, every tile's SRAM, and our own tables.

Each thread has a wasmtime store, and so a stack of its own. They share all the memory above the stack.
"""

import math
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import wasmtime

from ipubuild.core import host
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.ipu.chip import chip
from ipubuild.ipu.chip.calls import KERNEL_MEMORY
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.sim import memory
from ipubuild.ipu.sim.loops import LOOPS
from ipubuild.ipu.sim.settings import Settings
from ipubuild.ipu.sim.threads import Job, Rounds, Threads

Loop = Callable[[int, int, int, int], object]
"""One of the functions in LOOPS. After their three arguments, it takes the number of its thread."""

_PAGE = 1 << 16
_NAN = 0xFF80  # NaN as FP16 and as FP32. Its low byte is F143's only NaN.
_AVX512 = ("avx512f", "avx512vl", "avx512dq", "avx512vbmi", "avx512bitalg")
_UNUSED_FEATURES = {"avx2": _AVX512, "baseline": (*_AVX512, "avx", "avx2", "fma")}


class Overflow(BuildError):
    """A kernel would have stored a finite value as an infinity."""


def locate(tile: Ints, address: Ints) -> Ints:
    """Where addresses of tiles are in the sandbox."""
    return KERNEL_MEMORY + tile.astype(np.int64) * chip.TILE_BYTES + address - chip.BASE


class Sandbox:
    def __init__(self, code: bytes, tiles: int, table_bytes: int, settings: Settings) -> None:
        self._timeout = settings.timeout
        self._free = KERNEL_MEMORY + tiles * chip.TILE_BYTES
        pages = chip.ceil_div(self._free + table_bytes, _PAGE)
        threads = memory.threads_that_fit(settings.threads, pages * _PAGE)
        engine = wasmtime.Engine(_config(settings.cpu))
        self.threads = Threads(threads, engine.increment_epoch)
        with prefixed("The simulator cannot set up its memory", (wasmtime.WasmtimeError, OSError)):
            self._stores = [_Store(engine, pages) for _ in range(threads)]
            if threads > 1:
                memory.share([store.bytes[KERNEL_MEMORY:] for store in self._stores])
        self.bytes = self._stores[0].bytes
        self._halves = self.bytes[KERNEL_MEMORY : self._free].view("<u2").reshape(tiles, -1)
        self._loops = wasmtime.Module(engine, LOOPS)
        self._linked: dict[str | None, list[wasmtime.Func]] = {}
        try:
            module = wasmtime.Module(engine, code)
            starts = Rounds(([partial(each.load, module)] for each in self._stores), threads)
            self.run(starts, lambda _: ("the start of its code", ""))
        except wasmtime.WasmtimeError as error:
            reason = " ".join(str(error).split())
            raise BuildError(f"Refused: the package's code does not load: {reason:.300}") from None

    def fill(
        self, tiles: Ints | slice, address: int = chip.BASE, size: int = chip.TILE_BYTES, halfword: int = _NAN
    ) -> None:
        start = max(0, address - chip.BASE)
        self._halves[tiles, start // 2 : (start + size) // 2] = halfword

    def reserve(self, shape: tuple[int, ...]) -> tuple[Ints, int]:
        """Room for a table, and where that starts."""
        start, self._free = self._free, self._free + 4 * math.prod(shape)
        return self.bytes[start : self._free].view("<i4").reshape(shape), start

    def loop(self, kernel: str | None = None) -> Loop:
        """The loop that calls a kernel, or else the one that moves bytes."""
        if kernel not in self._linked:
            self._linked[kernel] = [store.link(self._loops, kernel) for store in self._stores]
        stores, functions = self._stores, self._linked[kernel]
        return lambda start, end, third, thread: functions[thread](stores[thread].store, start, end, third)

    def run(self, job: Job, describe: Callable[[int], tuple[str, str]]) -> None:
        """Each round must end within the time limit. Native code reports an overflow as FloatingPointError.

        `describe` names a round in an error, and gives the operator that its overflow is blamed on.
        """
        for each in self._stores:
            each.store.set_epoch_deadline(1)
        try:
            self.threads.run(job, self._timeout)
        except (wasmtime.Trap, FloatingPointError) as error:
            subject, operator = describe(job.round)
            overflow = wasmtime.TrapCode.INTEGER_OVERFLOW  # See kernels/target.h.
            if isinstance(error, wasmtime.Trap) and not (operator and error.trap_code == overflow):
                raise BuildError(f"Refused: {subject} stopped: {error.message:.600}") from None
            raise Overflow(
                f"{operator} overflows: it makes a value past FP16's largest, 65504, where the device "
                "must store FP16. Check the inputs' scale, or scale down what leads up to it."
            ) from None
        except TimeoutError:
            raise BuildError(
                f"Refused: {describe(job.round)[0]} did not end within {self._timeout:g} s. "
                "IPUBUILD_SIM_TIMEOUT sets that limit, in seconds."
            ) from None


class _Store:
    """What one thread has to itself."""

    _kernels: wasmtime.Instance

    def __init__(self, engine: wasmtime.Engine, pages: int) -> None:
        self.store = wasmtime.Store(engine)
        self.store.set_limits(table_elements=1024)  # Kernels need none, and a damaged module may ask for any.
        self._memory = wasmtime.Memory(self.store, wasmtime.MemoryType(wasmtime.Limits(pages, pages)))
        self.bytes = np.frombuffer(memoryview(self._memory.get_buffer_ptr(self.store)), np.uint8)

    def load(self, code: wasmtime.Module, _: int) -> None:
        """This is a task, since a module may have a start function."""
        self._kernels = wasmtime.Instance(self.store, code, [self._memory])

    def link(self, loops: wasmtime.Module, kernel: str | None) -> wasmtime.Func:
        store = self.store
        with suppress(KeyError, wasmtime.WasmtimeError):
            if kernel:
                body = self._kernels.exports(store)[f"kernel_{kernel}"]
            else:
                body = wasmtime.Func(store, wasmtime.FuncType([wasmtime.ValType.i32()], []), lambda _: None)
            linked = wasmtime.Instance(store, loops, [self._memory, body])
            function = linked.exports(store)["call" if kernel else "move"]
            assert isinstance(function, wasmtime.Func)
            return function
        raise BuildError(f"Refused: the package's code has no kernel {kernel}.")


def _config(cpu: str) -> wasmtime.Config:
    config = wasmtime.Config()
    config.epoch_interruption = True
    config.wasm_multi_memory = False  # A memory of the code's own would escape our limits.
    config.parallel_compilation = False  # The code is small, and wasmtime aborts if a thread will not start.
    if host.spare_address_space() is not None:
        # By default a memory takes 4 GiB of addresses, so that its bounds need no checks.
        config.memory_reservation = config.memory_reservation_for_growth = 0
        config.memory_guard_size = _PAGE
    if platform.machine() == "x86_64":
        for feature in _UNUSED_FEATURES.get(cpu, ()):
            config.cranelift_flag_set(f"has_{feature}", "false")
    return config
