"""What takes the place of the host's headers, which a run-time compiler lacks or cannot read."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

from infinirt_core.backends.rtc.lexing import DIRECTIVE, logical_lines, words_in

INCLUDE_FOLDER = os.path.join(os.path.dirname(__file__), "include")

FROM_LIBCUDACXX = (
    "array atomic bit complex concepts functional initializer_list iterator limits numeric optional ratio "
    "span tuple type_traits utility variant"
)
# Files of kernels include these for their host code, and the rest have nothing that is not built in.
_EMPTY = (
    "chrono condition_variable cstdarg ctime cuda_profiler_api.h deque exception filesystem fstream future "
    "iomanip iostream istream list map memory memory.h mutex ostream pthread.h queue random set sstream "
    "stdarg.h stdbool.h stdexcept string string_view sys/time.h sys/types.h thread time.h typeinfo unistd.h "
    "stack unordered_map unordered_set vector assert.h cassert cstdio stdio.h"
)
_HOST_THRUST = "copy count device_ptr device_vector execution_policy host_vector reduce scan sort transform"
_ALIASES = {
    **{
        f"c{name}": f"{name}.h"
        for name in ("float", "limits", "math", "stddef", "stdint", "stdlib", "string")
    },
    **dict.fromkeys(("inttypes.h", "cinttypes"), "stdint.h"),
    "algorithm": "infinirt_algorithm.h",
    "cub/cub.cuh": "infinirt_cub.h",
    **dict.fromkeys(("cublas_v2.h", "cublasLt.h"), "infinirt_halves.h"),
}
SUBSTITUTES = {
    **dict.fromkeys(_EMPTY.split(), ""),
    **{f"thrust/{name}.h": "" for name in _HOST_THRUST.split()},
    "cuda.h": "#define CUDA_VERSION (__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)\n",
    **{name: f"#include <{other}>\n" for name, other in _ALIASES.items()},
    **{
        name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
        for name in FROM_LIBCUDACXX.split()
    },
}
# Headers that nvcc's own bring along. They are slow to read, so only a source that needs one gets it.
_IMPLIED = {
    "type_traits": re.compile(
        rb"\bstd::(is_|aligned_storage|enable_if|conditional|remove_|decay|common_type|make_|\w+_type\b)"
    ),
    "limits": re.compile(rb"\bstd::numeric_limits"),
    "infinirt_host.h": re.compile(rb"\bstd::(function|(unordered_)?map|\w+_ptr|vector|ostream|string)\b"),
    "algorithm": re.compile(rb"\bstd::(min|max)\b"),
    "cuda_device_runtime_api.h": re.compile(rb"\bcuda(GridDependency|TriggerProgrammatic)"),
}

PYTORCH = ("ATen/", "THC/", "TH/", "c10/", "torch/")
_THRUST = {"infinirt_thrust.h": re.compile(rb"\bthrust\b|\bc10::complex")}
# These are slow to read or may clash with the source's own names, so only device code that needs one gets it.
_PARTS_OF_LIBRARIES: dict[tuple[str, ...], dict[str, re.Pattern[bytes]]] = {
    ("thrust/",): _THRUST,
    PYTORCH: {
        "infinirt_torch_limits.h": re.compile(rb"\bnumeric_limits\b"),
        "infinirt_torch_philox.h": re.compile(rb"\bphilox::"),
        **_THRUST,
    },
}
# Under nvcc, the host's headers bring one another along. `%b` is `std::`, which a using-directive spares.
_BROUGHT_ALONG = {
    "array": rb"%barray\s*<",
    "limits": rb"%bnumeric_limits",
    "tuple": rb"%b(?:tuple\s*<|make_tuple|tie\s*\()",
    "type_traits": rb"%b(?:is_\w+|(?:enable_if|conditional|void|underlying_type)(?:_t)?|\w+_constant)\s*<",
    "utility": rb"%b(?:pair\s*<|make_pair|swap\s*\(|\w+_sequence|declval)",
    "infinirt_complex.h": rb"%bcomplex\s*<|\bstd::complex",
}
_STD_NAME = re.compile(rb"\bstd\s*::\s*(\w+)")
_OF_THE_HOST = words_in(b"cerr chrono cout endl function ifstream istream map ofstream ostream string vector")
_TORCH_WARPS = re.compile(r".*(?:DeviceUtils|block_reduce|Reduce)\.cuh")
# These have nothing for kernels, and define no macro that a kernel's conditions would test.
_FOR_THE_HOST = re.compile(
    r"(?:sys|arpa|net|netinet|bits|GL|GLFW|pybind11|nvtx3|cub/device)/.*|cub/util_allocator\.cuh"
    r"|(?:boost|gflags|glog|gtest|opencv2)/.*|.*\.pb\.h|cblas\.h"
    r"|any|bitset|c(?:ctype|errno|fenv|harconv|locale|odecvt|setjmp|signal|wchar|wctype)|execution|format"
    r"|forward_list|ios|iosfwd|locale|memory_resource|nvfunctional|regex|shared_mutex|streambuf|system_error"
    r"|typeindex|valarray|(?:Python|mex|mpi|omp|tmwtypes|\w*intrin)\.h"
    r"|(?:alloca|ctype|dirent|dlfcn|err|errno|execinfo|fcntl|fenv|getopt|glob|libgen|locale|malloc|poll|sched"
    r"|semaphore|setjmp|signal|strings|syslog|termios|wchar)\.h"
    r"|(?:cuda_\w+_interop|cudaE?GL|cudaProfiler|cuda_occupancy|cudaTypedefs|cupti|nvToolsExt\w*|nvml|nvrtc)\.h"
    r"|(?:channel_descriptor|driver_functions|sm_\d+_\w+|(?:texture|surface)_\w*functions)\.h"
)
_HOST_LIBRARY = re.compile(r"(?:cublas|cudnn|cufft|cusolver|cusparse|nccl|npp)\w*\.h")
# NVRTC reads these parts of Thrust.
_DEVICE_THRUST = re.compile(
    r"thrust/(?:tuple|pair|functional|version|detail/config"
    r"|iterator/(?:iterator_\w+|(?:counting|constant|transform|zip)_iterator))\.h"
)
# The macros of a library whose headers are left out start with one of these.
MACRO_PREFIXES = {
    **dict.fromkeys(PYTORCH, "AT_ C10_ TORCH_"),
    **{
        name: f"{name.upper()}_"
        for name in ("boost", "cublas", "cudnn", "cufft", "cusolver", "cusparse", "nccl")
    },
    "opencv": "CV_",
}
MISSING = re.compile(r'#warning directive: "([^"\n]+)" was not found')
_DEVICE_SUFFIXES = (".cu", ".cuh")


def for_host_header(name: str) -> str | None:
    """What a file with host code gets for a header of the host's, or None if it is not known as one."""
    if name.startswith(PYTORCH):
        header = "infinirt_torch_warps.h" if _TORCH_WARPS.fullmatch(name) else "infinirt_torch.h"
        return f"#include <{header}>\n"
    if name.startswith("thrust/") and not _DEVICE_THRUST.fullmatch(name):
        return "namespace thrust {}\n"
    if _HOST_LIBRARY.fullmatch(name):
        return "#include <infinirt_libraries.h>\n"
    return "" if _FOR_THE_HOST.fullmatch(name) or name in FROM_LIBCUDACXX.split() else None


def for_missing_header(name: str) -> str | None:
    """Return a text that warns of a missing header, or None if its name shows that it has device code."""
    if name.startswith("curand_"):
        advice = "install nvidia-curand-cu12, as the extra infinirt-core[curand] does"
        return f'#error cannot open source file "{name}"; {advice}\n'
    if name == "curand.h":
        return ""
    if name.endswith(_DEVICE_SUFFIXES):
        return None
    return f'#line 1 "<missing>"\n#warning "{name}" was not found, and is taken for a header of host code\n'


@cache
def defined_by_substitutes() -> bytes:
    """Code with the definitions of the substitutes' macros."""
    names = ("infinirt_torch.h", "float.h", "limits.h", "math.h", "stddef.h", "stdint.h")
    texts = [Path(INCLUDE_FOLDER, name).read_bytes() for name in names]
    return logical_lines(b"\n".join([*texts, SUBSTITUTES["cuda.h"].encode()]))


def implied_by(code: bytes) -> set[str]:
    """The headers that code uses without including them."""
    return {name for name, sign in _IMPLIED.items() if sign.search(code)}


def needed_by_device_code(code: bytes, left_out: Collection[str]) -> set[str]:
    """The headers that give device code what it uses of the host's, which are `left_out`."""
    code = DIRECTIVE.sub(lambda found: b"" if found[1] == b"include" else found[0], code)
    scope = rb"(?<![\w.>])" if re.search(rb"using\s+namespace\s+std\b", code) else rb"\bstd::"
    needed = {name for name, sign in _BROUGHT_ALONG.items() if re.search(sign % scope, code)}
    if set(_STD_NAME.findall(code)) - _std_names_without_libcudacxx():
        needed.update(name for name in FROM_LIBCUDACXX.split() if name in left_out and name != "complex")
    for starts, parts in _PARTS_OF_LIBRARIES.items():
        if any(name.startswith(starts) for name in left_out):
            needed.update(name for name, sign in parts.items() if sign.search(code))
    return needed


@cache
def _std_names_without_libcudacxx() -> set[bytes]:
    functions = words_in(logical_lines(Path(INCLUDE_FOLDER, "math.h").read_bytes()))
    integers = {b"%bint%d_t" % (sign, bits) for sign in (b"", b"u") for bits in (8, 16, 32, 64)}
    others = words_in(b"clamp complex forward max memcpy memset min move ptrdiff_t size_t uintptr_t")
    return functions | {name + b"f" for name in functions} | integers | others | _OF_THE_HOST
