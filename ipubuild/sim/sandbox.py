"""One WebAssembly memory that holds the kernels' stack, every tile's SRAM, and the simulator's tables."""

from collections.abc import Callable

import numpy as np
import wasmtime

from ipubuild.errors import BuildError
from ipubuild.sim.loops import LOOPS
from ipubuild.target import chip
from ipubuild.target.calls import KERNEL_MEMORY
from ipubuild.target.chip import Ints

_PAGE = 1 << 16
_NAN = 0xFF80  # NaN as FP16 and as FP32. Its low byte is F143's only NaN.


class Sandbox:
    def __init__(self, code: bytes, tiles: int, table_bytes: int) -> None:
        self._store = wasmtime.Store()
        self._store.set_limits(
            table_elements=1024
        )  # Kernels need none, and a damaged module may ask for any.
        self._free = KERNEL_MEMORY + tiles * chip.TILE_BYTES
        pages = chip.ceil_div(self._free + table_bytes, _PAGE)
        self._memory = wasmtime.Memory(self._store, wasmtime.MemoryType(wasmtime.Limits(pages, pages)))
        self._loops = wasmtime.Module(self._store.engine, LOOPS)
        try:
            self._kernels = wasmtime.Instance(
                self._store, wasmtime.Module(self._store.engine, code), [self._memory]
            )
        except (wasmtime.WasmtimeError, wasmtime.Trap) as error:
            raise BuildError(
                f"Refused: the package's code does not load: {' '.join(str(error).split()):.300}"
            ) from None
        self.bytes = np.frombuffer(memoryview(self._memory.get_buffer_ptr(self._store)), np.uint8)
        self.bytes[KERNEL_MEMORY : self._free].view("<u2").fill(_NAN)
        self._halves = self.bytes[KERNEL_MEMORY : self._free].view("<u2").reshape(tiles, -1)

    def refill(self, tiles: Ints, address: int, size: int) -> None:
        """Makes a range of these tiles NaN again."""
        start = max(0, address - chip.BASE)
        self._halves[tiles, start // 2 : (start + size) // 2] = _NAN

    @staticmethod
    def locate(tile: Ints, address: Ints) -> Ints:
        return KERNEL_MEMORY + tile.astype(np.int64) * chip.TILE_BYTES + address - chip.BASE

    def reserve(self, rows: int, columns: int) -> tuple[Ints, int, int]:
        """A table in memory, with its start and end."""
        start, self._free = self._free, self._free + 4 * rows * columns
        return self.bytes[start : self._free].view("<i4").reshape(rows, columns), start, self._free

    def loop(self, name: str, kernel: str | None = None) -> Callable[..., object]:
        """One of the functions in LOOPS."""
        idle = wasmtime.Func(self._store, wasmtime.FuncType([wasmtime.ValType.i32()], []), lambda _: None)
        try:
            body = self._kernels.exports(self._store)[f"kernel_{kernel}"] if kernel else idle
            function = wasmtime.Instance(self._store, self._loops, [self._memory, body]).exports(self._store)[
                name
            ]
        except (KeyError, wasmtime.WasmtimeError):
            raise BuildError(f"Refused: the package's code has no kernel {kernel}.") from None
        assert isinstance(function, wasmtime.Func)

        def run(*arguments: int) -> object:
            try:
                return function(self._store, *arguments)
            except wasmtime.Trap as trap:
                raise BuildError(f"Refused: the kernel {kernel} stopped: {trap.message}") from None

        return run
