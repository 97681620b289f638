"""Loads an image of format 1: a shared object, whose kernels run a thread at a time."""

from __future__ import annotations

import _ctypes
import ctypes
import os
import tempfile
from typing import Literal

from infinirt_core.plugin import KernelInfo, ParamInfo
from infinirt_core.plugin._threads.bodies import free_function, new_function
from infinirt_core.plugin.errors import ArgumentError, CompileError
from infinirt_core.plugin.library import is_whole_elf

_KINDS: dict[str, tuple[Literal["pointer", "integer", "float"], ...]] = {
    "p": ("pointer",),
    "i": ("integer",),
    "f": ("float",),
    "s": (),
}


class SharedObject:
    """One loaded copy of an image, with global variables of its own."""

    def __init__(self, image: bytes) -> None:
        self._library = _open(image)
        self._kernels: dict[str, KernelInfo] = {}
        self._names = self._text("infinirt_names").split()

    def kernel(self, name: str) -> KernelInfo:
        matches = [number for number, full in enumerate(self._names) if name in (full, full.split("::")[-1])]
        if len(matches) != 1:
            raise ArgumentError(f"the module has no single kernel {name!r}; it has: {', '.join(self._names)}")
        if name not in self._kernels:
            signature = self._text(f"infinirt_signature_{matches[0]}")
            count = len(signature) // 2
            params = zip(signature[:count], signature[count:], strict=True)
            body = ctypes.cast(self._library[f"infinirt_body_{matches[0]}"], ctypes.c_void_p).value or 0
            self._kernels[name] = KernelInfo(
                new_function(body, count),
                tuple(ParamInfo(int(size), _KINDS[kind]) for kind, size in params),
                stateful=not hasattr(self._library, "infinirt_stateless"),
            )
        return self._kernels[name]

    def variable(self, name: str) -> tuple[int, int]:
        raise ArgumentError(
            f"this image does not show its variables; compile its source again to reach {name!r}"
        )

    def unload(self) -> None:
        for kernel in self._kernels.values():
            free_function(kernel.handle)
        _ctypes.dlclose(self._library._handle)

    def _text(self, symbol: str) -> str:
        function = self._library[symbol]
        function.restype = ctypes.c_char_p
        return str(function().decode())


def _open(image: bytes) -> ctypes.CDLL:
    if b"infinirt_names\0" not in image or not is_whole_elf(image):
        raise CompileError("the CPU loads only PTX, and the whole `image` of a module")
    # A file in memory, since the temporary folder may forbid execution. The link gives it a name
    # that the loader has not seen.
    with open(os.memfd_create("infinirt"), "wb") as file, tempfile.TemporaryDirectory() as folder:
        file.write(image)
        file.flush()
        link = os.path.join(folder, "module.so")
        os.symlink(f"/proc/self/fd/{file.fileno()}", link)
        try:
            return ctypes.CDLL(link)
        except OSError as error:
            raise CompileError(f"the image did not load: {error}") from None
