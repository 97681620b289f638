"""The CPU's device memory: the host's own."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
from pathlib import Path

from infinirt_core.plugin.errors import OutOfMemoryError

_ALIGNMENT = 256
_HUGE_PAGE = 2 << 20

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.argtypes = ctypes.c_size_t, ctypes.c_size_t
_libc.aligned_alloc.restype = ctypes.c_void_p
_libc.free.argtypes = (ctypes.c_void_p,)
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Heap:
    """Gives out no more than the machine has: Linux would promise more, and kill the process on use."""

    def __init__(self) -> None:
        self.total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._sizes: dict[int, int] = {}
        self._allocated = 0

    def allocate(self, nbytes: int) -> int:
        huge = nbytes >= 2 * _HUGE_PAGE
        fits = self._allocated + nbytes <= self.total
        address: int | None = (
            _libc.aligned_alloc(_HUGE_PAGE if huge else _ALIGNMENT, nbytes) if fits else None
        )
        if not address:
            raise OutOfMemoryError(f"the host has no room for {nbytes} bytes")
        if huge:
            _libc.madvise(address, nbytes, mmap.MADV_HUGEPAGE)
        self._sizes[address] = nbytes
        self._allocated += nbytes
        return address

    def free(self, address: int) -> None:
        self._allocated -= self._sizes.pop(address)
        _libc.free(address)

    def available(self) -> int:
        kibibytes = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
        return min([self.total - self._allocated, *(1024 * int(count) for count in kibibytes)])
