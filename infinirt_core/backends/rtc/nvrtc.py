"""Finds NVRTC and its headers, in wheels or in a toolkit. What it says of itself is kept on disk."""

from __future__ import annotations

import ctypes
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from typing import NamedTuple

from infinirt_core.backends.rtc.compiler import Compiler, open_api
from infinirt_core.plugin.cache import cached_outputs
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_core.plugin.library import Library, file_identity

# The core requires the last, whose code every driver from that version on loads.
_MAJORS = (13, 12)
_TOOLKIT_VARIABLES = ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")
_USUAL_TOOLKIT = "/usr/local/cuda"
# Of the runtime, the compiler and CCCL, which are installed apart.
_HEADER_OF_EACH_PART = ("cuda_fp16.h", "crt/mma.h", "cuda/std/cstdint")
_FLAGS = ("-std=c++17", "--device-as-default-execution-space")
# From here on, a target with an "a" has all of the GPU's instructions.
_SPECIFIC_SINCE = 90
_SYNTAX_ONLY_SINCE = (12, 4)


class Nvrtc(NamedTuple):
    path: str
    major: int

    def version(self) -> tuple[int, ...]:
        return tuple(self._facts()[0])

    def architectures(self) -> list[int]:
        return self._facts()[1]

    def for_ptx(self, architecture: int, *flags: str) -> Compiler:
        return self._compiler(("PTX",), f"-arch=compute_{architecture}", *flags)

    def for_gpu(self, architecture: int) -> Compiler:
        """Return a compiler that gives PTX and a cubin, or only PTX if the GPU is newer than NVRTC."""
        if architecture not in (known := self.architectures()):
            return self.for_ptx(max(each for each in known if each <= architecture))
        # Only the front end may fuse a multiply and an add. Then the PTX fixes every rounding, and whatever
        # else is built from it gives the same bits.
        target = f"-arch=sm_{architecture}" + ("a" if architecture >= _SPECIFIC_SINCE else "")
        return self._compiler(("PTX", "CUBIN"), target, "--ptxas-options=--fmad=false")

    def _facts(self) -> list[list[int]]:
        def ask() -> list[bytes]:
            api = open_api(self.path, "nvrtc")
            known = (ctypes.c_int * api.get("GetNumSupportedArchs"))()
            api.call("GetSupportedArchs", known)
            return [json.dumps([api.get_pair("Version"), list(known)]).encode()]

        return list(json.loads(cached_outputs(["nvrtc", file_identity(self.path)], ask)[0]))

    def _compiler(self, outputs: tuple[str, ...], *flags: str) -> Compiler:
        quick = ("--fdevice-syntax-only",) if self.version() >= _SYNTAX_ONLY_SINCE else ()
        return Compiler(self.path, "nvrtc", outputs, (*_FLAGS, *flags), quick, _header_folders(self))


@cache
def find_nvrtc(driver_major: int = _MAJORS[0], architecture: int = 0) -> Nvrtc:
    """The first NVRTC whose code such a driver loads and that knows this GPU, or else an older GPU."""
    if driver_major < _MAJORS[-1]:
        raise UnsupportedError(
            f"the driver has CUDA {driver_major}, and compiling needs {_MAJORS[-1]}; update the driver"
        )
    others = []
    for nvrtc in _installed([major for major in _MAJORS if major <= driver_major]):
        if not architecture or architecture in nvrtc.architectures():
            return nvrtc
        others.append(nvrtc)
    for nvrtc in others:
        if min(nvrtc.architectures()) < architecture:
            return nvrtc
    faults = [f"{nvrtc.path} no longer supports sm_{architecture}" for nvrtc in others]
    if all(nvrtc.major != _MAJORS[-1] for nvrtc in others):
        faults.append(f"NVRTC {_MAJORS[-1]} was not found; install nvidia-cuda-nvrtc-cu{_MAJORS[-1]}")
    raise UnsupportedError("; ".join(faults))


def _installed(majors: Sequence[int]) -> Iterator[Nvrtc]:
    """Wheels come before toolkits of any version, as they do for CuPy and cuda-bindings.

    Those take an NVRTC that is already in the process, so loading another would change their compiler.
    """
    wheels = [(major, root) for major in majors for root in _wheels(major)]
    for (major, root), folder in product([*wheels, *product(majors, _toolkits())], ("lib", "lib64")):
        if os.path.isfile(path := os.path.join(root, folder, f"libnvrtc.so.{major}")):
            yield Nvrtc(path, major)
    for major in majors:
        with suppress(OSError):
            yield Nvrtc(Library(f"libnvrtc.so.{major}").file, major)


def _wheels(major: int) -> list[str]:
    """Wheels of CUDA 13 share one folder, and earlier ones each have their own."""
    packages = (
        [f"cu{major}"] if major >= 13 else ["cuda_nvrtc", "cuda_runtime", "cuda_cccl", "cuda_nvcc", "curand"]
    )
    return _existing(os.path.join(site, "nvidia", package) for site in sys.path for package in packages)


def _toolkits() -> list[str]:
    roots = [*filter(None, map(os.environ.get, _TOOLKIT_VARIABLES)), _USUAL_TOOLKIT]
    targets = [os.path.join(root, "targets", f"{os.uname().machine}-linux") for root in roots]
    return _existing([*targets, *roots])


def _existing(folders: Iterable[str]) -> list[str]:
    return list(filter(os.path.isdir, dict.fromkeys(map(os.path.abspath, folders))))


@cache
def _header_folders(nvrtc: Nvrtc) -> tuple[str, ...]:
    """The header folders of NVRTC's version. CUDA 12's go first if those lack a part, as PyTorch's do."""
    own = _headers_of(nvrtc.major, os.path.dirname(os.path.dirname(nvrtc.path)))
    is_whole = all(any(os.path.isfile(f"{folder}/{name}") for folder in own) for name in _HEADER_OF_EACH_PART)
    return tuple(own if is_whole else dict.fromkeys([*_headers_of(_MAJORS[-1]), *own]))


def _headers_of(major: int, *first_roots: str) -> list[str]:
    roots = [*first_roots, *_wheels(major), *_toolkits()]
    includes = dict.fromkeys(os.path.realpath(os.path.join(root, "include")) for root in roots)
    ours = [folder for folder in includes if _major_of(folder) in (major, None) and folder != "/usr/include"]
    return _existing(path for folder in ours for path in (folder, os.path.join(folder, "cccl")))


def _major_of(folder: str) -> int | None:
    """The CUDA version of a folder of headers. It is None for a wheel that does not say, and else 0."""
    with suppress(OSError), open(os.path.join(folder, "cuda_runtime_api.h"), "rb") as file:
        if found := re.search(rb"#define CUDART_VERSION\s+(\d+)", file.read(1 << 15)):
            return int(found[1]) // 1000
    return None if "/nvidia/" in folder else 0
