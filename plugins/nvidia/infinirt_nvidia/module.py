"""A loaded module, its kernels and their variants."""

from __future__ import annotations

import ctypes
import itertools
import json
import re
import threading
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from infinirt_core.plugin import KernelInfo, KernelVariant, ParamInfo, Wait
from infinirt_core.plugin.cache import cached_build
from infinirt_core.plugin.errors import ArgumentError, CompileError, UnsupportedError
from infinirt_core.plugin.library import file_identity
from infinirt_nvidia import kernels
from infinirt_nvidia.driver import Gpu
from infinirt_nvidia.loading import assemble, for_this_driver, function, load
from infinirt_nvidia.ptx import WAIT, Ptx
from infinirt_nvidia.variants import Request, rewrite

# A variant on disk is stale once one of these has changed.
_REWRITER = [
    file_identity(Path(__file__).with_name(name)) for name in ("variants.py", "early_reads.py", "ptx.py")
]
# For each GPU and kernel's handle, its module and its name there.
owners: dict[tuple[Gpu, int], tuple[GpuModule, str]] = {}


class GpuModule:
    """An image, which the driver gets when `load` is first called. Only one that `is_ours` has variants."""

    def __init__(self, gpu: Gpu, image: bytes, ptx: str | None, is_ours: bool) -> None:
        self._gpu = gpu
        self._image = image
        self._handles: list[int] = []
        self._loading = threading.RLock()
        self._is_ours = is_ours
        self._ptx = None if ptx is None else Ptx(ptx)
        self._kernels: dict[str, KernelInfo] = {}
        self._variants: dict[tuple[str, Request], KernelVariant | str] = {}

    def load(self) -> int:
        with self._loading:
            if not self._handles and self._is_ours and not self._image.startswith(b"\x7fELF"):
                self._handles.append(for_this_driver(load, self._gpu.cuda, self._image.decode()))
            elif not self._handles:
                self._handles.append(load(self._gpu.cuda, self._image))
            return self._handles[0]

    def unload(self) -> None:
        for kernel in self._kernels.values():
            owners.pop((self._gpu, kernel.handle), None)
        for handle in self._handles:
            self._gpu.cuda.call("cuModuleUnload", handle)

    def kernel(self, name: str, may_load: bool) -> KernelInfo:
        if name in self._kernels:
            return self._kernels[name]
        symbol = self._symbol(name)
        if not may_load:
            return self._describe(symbol, 0, KernelInfo.max_threads, self._gpu.max_shared)
        kernel = self._describe(symbol, *function(self._gpu, self.load(), symbol))
        owners[self._gpu, kernel.handle] = self, symbol
        return self._kernels.setdefault(name, kernel)

    def _describe(self, symbol: str, handle: int, max_threads: int, max_shared: int) -> KernelInfo:
        if self._ptx is not None:
            entry = self._ptx.entries[symbol]
            return KernelInfo(handle, entry.params, max_threads, max_shared, self._ptx.is_stateful(entry))
        image = self._image
        may_have_state = not image.startswith(b"\x7fELF") or b".nv.global" in image or b"malloc" in image
        return KernelInfo(handle, _param_sizes(self._gpu, handle), max_threads, max_shared, may_have_state)

    def variant(self, symbol: str, request: Request) -> KernelVariant:
        with self._loading:
            if (symbol, request) not in self._variants:
                self._variants[symbol, request] = self._load_variant(symbol, request)
        if isinstance(variant := self._variants[symbol, request], str):
            raise UnsupportedError(variant)
        return variant

    def _load_variant(self, symbol: str, request: Request) -> KernelVariant | str:
        """The variant, or the reason that there is none."""
        if self._ptx is None or not self._is_ours:
            return "it was loaded from an image, not compiled from source"
        entry = self._ptx.entries[symbol]
        if request.wait is Wait.AS_PLACED and WAIT not in entry.body:
            return "its author placed no wait"
        key = ["variant", self._ptx.digest, symbol, repr(request), *_REWRITER, *_target(self._gpu)]
        cubin, facts = cached_build("", key, partial(_build_variant, self._gpu, self._ptx, symbol, request))
        if not cubin:
            return facts.decode()
        early_params, rows = json.loads(facts)
        self._handles.append(module := load(self._gpu.cuda, cubin))
        return KernelVariant(*function(self._gpu, module, symbol)[:2], frozenset(early_params), rows)

    def _symbol(self, name: str) -> str:
        """The kernel's name in the image, which C++ linkage mangles."""
        if self._ptx is None or name in self._ptx.entries:
            return name
        mangled = "".join(f"{len(part)}{part}" for part in name.split("::"))
        pattern = re.compile(rf"_Z(?:{re.escape(mangled)}|N\w*{re.escape(mangled)}E)")
        matches = [symbol for symbol in self._ptx.entries if pattern.match(symbol)]
        if len(matches) != 1:
            raise ArgumentError(
                f"the module has no single kernel {name!r}; it has: {', '.join(self._ptx.entries)}"
            )
        return matches[0]


def _target(gpu: Gpu) -> list[str]:
    return [str(gpu.architecture), gpu.cuda.identity]


def _build_variant(gpu: Gpu, module: Ptx, symbol: str, request: Request) -> Sequence[bytes]:
    """A cubin and what is known of it, or no cubin and the reason."""
    try:
        text, early_params, rows = rewrite(module, module.entries[symbol], request)
        return for_this_driver(assemble, gpu.cuda, text), json.dumps([sorted(early_params), rows]).encode()
    except UnsupportedError as error:
        return b"", str(error).encode()
    except CompileError as error:
        raise UnsupportedError(f"the driver refused its variant: {error}") from error


def _param_sizes(gpu: Gpu, handle: int) -> tuple[ParamInfo, ...] | None:
    if not (handle and gpu.cuda.has("cuFuncGetParamInfo")):
        return None
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    params = []
    for index in itertools.count():
        if gpu.cuda.library.call(
            "cuFuncGetParamInfo", handle, index, ctypes.byref(offset), ctypes.byref(size)
        ):
            break
        params.append(ParamInfo(size.value))
    return tuple(params)


def service_kernel(gpu: Gpu, name: str, file: str = "service.ptx") -> int:
    return _service_module(gpu, file).kernel(name, True).handle


@cache
def _service_module(gpu: Gpu, file: str) -> GpuModule:
    text = (kernels.FOLDER / file).read_text()
    text = re.sub(r"\.target \S+", f".target sm_{min(gpu.architecture, 90)}", text, count=1)
    if ".extern" in text:  # Only the driver's loader knows its built-in functions.
        return GpuModule(gpu, text.encode(), text, is_ours=True)
    (cubin,) = cached_build(
        "", ["service", text, *_target(gpu)], lambda: [for_this_driver(assemble, gpu.cuda, text)]
    )
    return GpuModule(gpu, cubin, text, is_ours=True)
