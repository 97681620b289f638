"""AMD's run-time compiler, with the headers and the 32-wide warps that CUDA C expects."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from functools import cache

from infinirt_core.backends.rtc.compiler import Source
from infinirt_core.backends.rtc.headers import Includes
from infinirt_core.backends.rtc.portable import CudaCompiler, cuda_prelude
from infinirt_core.backends.rtc.substitutes import INCLUDE_FOLDER, SUBSTITUTES

_PRELUDE = "#include <infinirt_hip.h>\n"
# hiprtc has what these declare built in. The last two keep libcu++ from reading the host's C++ library.
_EMPTY = (
    "cooperative_groups.h cuda_fp16.h cuda_runtime.h cuda_runtime_api.h device_functions.h "
    "device_launch_parameters.h vector_functions.h vector_types.h hip/hip_cooperative_groups.h "
    "hip/hip_bfloat16.h hip/hip_fp16.h hip/hip_runtime.h ciso646 version"
)
_SUBSTITUTES = {
    **SUBSTITUTES,
    **dict.fromkeys(_EMPTY.split(), ""),
    **dict.fromkeys(("cuda_bf16.h", "hip/hip_bf16.h"), "#include <infinirt_hip_bf16.h>\n"),
    **dict.fromkeys(("assert.h", "cassert"), "#include <infinirt_hip_assert.h>\n"),
}
_LIBCUDACXX_HEADER = re.compile(r"cuda/std/[a-z]\w*")
# These have PTX in them.
_ONLY_FOR_NVIDIA = re.compile(
    r"(?:cub|thrust)/.*|cuda/[a-z]\w*|cuda/std/(?:atomic|barrier|latch|semaphore)|mma\.h|curand_kernel\.h"
)
# Under these macros libcu++ takes the compiler for NVRTC, and so asks for no header of the host's.
# None leaves a macro undefined.
_AS_NVRTC = {
    "__clang__": None,
    "__GNUC__": None,
    "__CUDACC_RTC__": 1,
    "__CUDACC_VER_MAJOR__": 12,
    "__CUDACC_VER_MINOR__": 6,
    "__CUDACC_VER_BUILD__": 0,
    "CCCL_DISABLE_FP16_SUPPORT": 1,
    # The prelude has macros for these votes, and libcu++ has classes of the same names.
    "__all": None,
    "__any": None,
}


@dataclass(frozen=True)
class HipCompiler(CudaCompiler):
    def _includes(self, source: Source, has_host_code: bool = False) -> Includes:
        text = (_PRELUDE + source.forced_includes()).encode() + source.encoded()
        folder, toolchain = os.path.dirname(source.path), [INCLUDE_FOLDER, _libcudacxx_folder()]
        return Includes(text, folder, source.values_of("-I"), toolchain, substitute_for=_substitute_for)

    def _surroundings(self, source: Source, is_implicit: bool) -> tuple[str, dict[str, str], list[str]]:
        includes = self._includes(source)
        implied = includes.add_implied([source.encoded(), *includes.texts.values()]) if is_implicit else ""
        whole = source.with_forced_includes(source.encoded(), implied)
        text, headers = includes.in_memory(whole, includes.texts)
        is_hip = any(name.startswith("hip/") for name in includes.names)
        has_libcudacxx = any(map(_LIBCUDACXX_HEADER.fullmatch, includes.names))
        flags = [
            f"-DINFINIRT_IMPLICIT_HEADERS={int(is_implicit)}",
            f"-DINFINIRT_CUDA_WARPS={int(not is_hip)}",
            f"-DINFINIRT_LIBCUDACXX={int(has_libcudacxx)}",
            f"-I{INCLUDE_FOLDER}",
            f"-idirafter{_libcudacxx_folder()}",
        ]
        # hiprtc refuses a header that is empty.
        return cuda_prelude() + _PRELUDE + text, {name: f"{each}\n" for name, each in headers.items()}, flags


@cache
def _libcudacxx_folder() -> str:
    """The headers of the wheel that the core requires. A toolkit's folder would bring NVIDIA's others too."""
    folders = [os.path.abspath(os.path.join(site, "nvidia/cuda_cccl/include")) for site in sys.path]
    return next(filter(os.path.isdir, folders), INCLUDE_FOLDER)


def _substitute_for(name: str) -> str | None:
    if name in _SUBSTITUTES:
        return _SUBSTITUTES[name]
    if _ONLY_FOR_NVIDIA.fullmatch(name):
        return f'#error "{name} is written for NVIDIA GPUs, and hiprtc cannot compile it"'
    path = os.path.join(_libcudacxx_folder(), name)
    if not (_LIBCUDACXX_HEADER.fullmatch(name) and os.path.isfile(path)):
        return None
    lines = [f'#pragma push_macro("{macro}")\n#undef {macro}' for macro in _AS_NVRTC]
    lines += [f"#define {macro} {value}" for macro, value in _AS_NVRTC.items() if value is not None]
    lines += [
        "#pragma clang system_header",
        "#pragma clang force_cuda_host_device begin",
        f'#include "{path}"',
        "#pragma clang force_cuda_host_device end",
    ]
    lines += [f'#pragma pop_macro("{macro}")' for macro in _AS_NVRTC]
    if name == "cuda/std/limits":
        lines.append("#include <infinirt_hip_limits.h>")
    return "\n".join(lines)
