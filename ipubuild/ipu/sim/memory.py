"""Fits a device into the memory there is, and gives all its threads the same pages."""

import ctypes
import mmap
import os
from collections.abc import Sequence

from ipubuild.core import host
from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.calls import KERNEL_MEMORY
from ipubuild.ipu.chip.chip import Ints

_MIB = 1 << 20
_OTHER_BYTES = 128 * _MIB  # For Python, the compiled code, and the inputs and outputs.
_THREAD_ADDRESSES = 96 * _MIB  # A thread's stack, and the heap that the C library sets aside for it.
_HEAP_ADDRESSES = 256 * _MIB  # What the C library may take for other threads, once the limit lets it.
_MAP_FIXED = 0x10


def require_room(size: int) -> None:
    """Refuses a device of `size` bytes that would not fit even with one thread."""
    if (needed := size + _OTHER_BYTES) > (limit := host.memory()):
        raise BuildError(
            f"The simulator needs {needed // _MIB:,} MiB of memory for this package, "
            f"and this process may use {limit // _MIB:,} MiB."
        )
    needed, spare = needed + _THREAD_ADDRESSES, host.spare_address_space()
    if spare is not None and needed > spare:
        raise BuildError(
            f"The simulator needs at least {needed // _MIB:,} MiB of address space for this package, "
            f"and `ulimit -v` leaves it {spare // _MIB:,} MiB. "
            f"Raise that limit by {(needed - spare + _HEAP_ADDRESSES) // _MIB:,} MiB, "
            "which allows for the heaps of its threads."
        )


def threads_that_fit(wanted: int, size: int) -> int:
    """Threads share a device's `size` bytes, but each has a stack, and maps them at addresses of its own."""
    require_room(size)
    fitting = 1 + (host.memory() - size - _OTHER_BYTES) // KERNEL_MEMORY
    if (spare := host.spare_address_space()) is not None:
        fitting = min(fitting, (spare - _OTHER_BYTES) // (size + _THREAD_ADDRESSES))
    return max(1, min(wanted, fitting)) if hasattr(os, "memfd_create") else 1


def share(regions: Sequence[Ints]) -> None:
    """Replaces the pages of equal regions, each a whole number of pages, with one set of zeroed pages."""
    remap = ctypes.CDLL(None, use_errno=True).mmap
    remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    remap.restype = ctypes.c_void_p
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    file = os.memfd_create("ipubuild-tiles")
    try:
        os.ftruncate(file, regions[0].nbytes)
        for region in regions:
            if remap(region.ctypes.data, region.nbytes, access, flags, file, 0) != region.ctypes.data:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(file)
