"""The CPU's device memory: the host's own."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import re
from pathlib import Path

from infinirt_core.plugin._host_memory import usable_host_bytes
from infinirt_core.plugin.errors import ClosedError, Error, OutOfMemoryError, ResourceLimitError

_ALIGNMENT = 256
_HUGE_PAGE = 2 << 20

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t
_libc.free.argtypes = (ctypes.c_void_p,)
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Heap:
    """Keeps within the machine or container: Linux would promise more, and kill the process on use."""

    def __init__(self) -> None:
        self.total = usable_host_bytes()
        self._sizes: dict[int, int] = {}
        self._allocated = 0

    def allocate(self, nbytes: int) -> int:
        huge = nbytes >= 2 * _HUGE_PAGE
        result = ctypes.c_void_p()
        if self._allocated + nbytes <= self.total:
            _libc.posix_memalign(ctypes.byref(result), _HUGE_PAGE if huge else _ALIGNMENT, nbytes)
        if not (address := result.value):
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


class SharedMemory:
    """Files in memory, which another process opens through /proc. They last as long as any mapping does."""

    def __init__(self) -> None:
        self._mapped: dict[int, tuple[mmap.mmap, int]] = {}

    def allocate(self, nbytes: int) -> tuple[int, bytes]:
        name = f"infinirt-{os.urandom(8).hex()}"
        try:
            descriptor = os.memfd_create(name)
            address = self._map(descriptor, nbytes, is_new=True)
        except OSError as error:
            raise _explain(error) from error
        return address, f"{name} /proc/{os.getpid()}/fd/{descriptor}".encode()

    def open(self, token: bytes, nbytes: int) -> int:
        name, path = token.decode().split()
        try:
            # The descriptor's number may have gone to another file since.
            if not os.readlink(path).startswith(f"/memfd:{name}"):
                raise FileNotFoundError(path)
            return self._map(os.open(path, os.O_RDWR), nbytes, is_new=False)
        except OSError as error:
            raise _explain(error) from error

    def close(self, address: int) -> None:
        mapping, descriptor = self._mapped.pop(address)
        mapping.close()
        os.close(descriptor)

    def _map(self, descriptor: int, nbytes: int, is_new: bool) -> int:
        try:
            if is_new:
                os.ftruncate(descriptor, nbytes)
            mapping = mmap.mmap(descriptor, nbytes)
        except OSError:
            os.close(descriptor)
            raise
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self._mapped[address] = mapping, descriptor
        return address


def _explain(error: OSError) -> Error:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return ResourceLimitError(f"each shared buffer keeps two files open, and no more can be: {error}")
    if error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EFBIG):
        return OutOfMemoryError(f"the host has no room for the shared buffer: {error}")
    return ClosedError(f"the shared buffer cannot be opened; its process may have let it go: {error}")
