"""Finds NVRTC and its headers, in wheels or in a toolkit, without loading it."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from infinirt_core.backends.rtc.compiler import Compiler, open_api
from infinirt_core.plugin.cache import cached_outputs
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_core.plugin.library import Library, file_identity

_MAJORS = (13, 12)
_TOOLKIT_VARIABLES = ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")
_FLAGS = ("-std=c++17", "--device-as-default-execution-space")
# From here on, a target with an "a" has all of the GPU's instructions.
_SPECIFIC_SINCE = 90


class Nvrtc(NamedTuple):
    path: str
    major: int

    def architectures(self) -> list[int]:
        def ask() -> list[bytes]:
            api = open_api(self.path, "nvrtc")
            known = (ctypes.c_int * api.get("GetNumSupportedArchs"))()
            api.call("GetSupportedArchs", known)
            return [bytes(known)]

        return (
            memoryview(cached_outputs(["architectures", file_identity(self.path)], ask)[0]).cast("i").tolist()
        )

    def for_ptx(self, architecture: int, *flags: str) -> Compiler:
        return self._compiler(("PTX",), f"-arch=compute_{architecture}", *flags)

    def for_gpu(self, architecture: int) -> Compiler:
        """For a GPU that is newer than NVRTC, it gives only PTX."""
        if architecture not in (known := self.architectures()):
            return self.for_ptx(max(each for each in known if each <= architecture))
        # Only the front end may fuse a multiply and an add. Then the PTX fixes every rounding, and whatever
        # else is built from it gives the same bits.
        target = f"-arch=sm_{architecture}{'a' * (architecture >= _SPECIFIC_SINCE)}"
        return self._compiler(("PTX", "CUBIN"), target, "--ptxas-options=--fmad=false")

    def _compiler(self, outputs: tuple[str, ...], *flags: str) -> Compiler:
        quick = ("--fdevice-syntax-only",) * (self.major >= 13)
        return Compiler(self.path, "nvrtc", outputs, (*_FLAGS, *flags), quick, _header_folders(self))


@cache
def find_nvrtc(driver_major: int = _MAJORS[0], architecture: int = 0) -> Nvrtc:
    """The newest NVRTC whose code such a driver loads, and that knows a GPU this old."""
    faults = []
    for major in _MAJORS:
        if (path := _library(major)) is None:
            continue
        if major > driver_major:
            faults.append(f"{path} is of CUDA {major}, and the driver loads only code of CUDA {driver_major}")
        elif architecture and min(Nvrtc(path, major).architectures()) > architecture:
            faults.append(f"{path} no longer supports sm_{architecture}")
        else:
            return Nvrtc(path, major)
    if not faults:
        raise UnsupportedError("NVRTC was not found; install nvidia-cuda-nvrtc")
    raise UnsupportedError(
        f"{'; '.join(faults)}. Install infinirt-nvidia's nvrtc12 extra, or update the driver"
    )


def _library(major: int) -> str | None:
    name = f"libnvrtc.so.{major}"
    folders = [os.path.join(root, folder) for root in _roots(major) for folder in ("lib", "lib64")]
    for path in filter(os.path.isfile, (os.path.join(folder, name) for folder in folders)):
        return path
    with suppress(OSError):
        return Library(name).file
    return None


def _roots(major: int) -> list[str]:
    """Wheels of CUDA 13 share one folder, and earlier ones each have their own."""
    packages = [f"cu{major}"] if major >= 13 else ["cuda_nvrtc", "cuda_runtime", "cuda_cccl", "cuda_nvcc"]
    wheels = [
        os.path.join(os.path.abspath(site), "nvidia", package) for site in sys.path for package in packages
    ]
    toolkits = [*filter(None, map(os.environ.get, _TOOLKIT_VARIABLES)), "/usr/local/cuda"]
    targets = [os.path.join(root, "targets", f"{os.uname().machine}-linux") for root in toolkits]
    return [root for root in dict.fromkeys([*wheels, *targets, *toolkits]) if os.path.isdir(root)]


@cache
def _header_folders(nvrtc: Nvrtc) -> tuple[str, ...]:
    """Those of its own installation, then for what that lacks, of others with its major version."""
    roots = [os.path.dirname(os.path.dirname(nvrtc.path)), *_roots(nvrtc.major)]
    includes = dict.fromkeys(os.path.realpath(os.path.join(root, "include")) for root in roots)
    ours = [
        folder for folder in includes if _major_of(folder) in (nvrtc.major, None) and folder != "/usr/include"
    ]
    return tuple(
        path for folder in ours for path in (folder, os.path.join(folder, "cccl")) if os.path.isdir(path)
    )


def _major_of(folder: str) -> int | None:
    """The CUDA version of a folder of headers. It is None for a wheel that does not say, and else 0."""
    with suppress(OSError), open(os.path.join(folder, "cuda_runtime_api.h"), "rb") as file:
        if found := re.search(rb"#define CUDART_VERSION\s+(\d+)", file.read(1 << 15)):
            return int(found[1]) // 1000
    return None if "/nvidia/" in folder else 0
