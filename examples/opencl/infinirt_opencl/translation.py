"""Rewrites a subset of CUDA C as OpenCL C: plain kernels, their indices, `__shared__` and float functions."""

from __future__ import annotations

import re

_INDICES = {
    "threadIdx": "local_id",
    "blockIdx": "group_id",
    "blockDim": "local_size",
    "gridDim": "num_groups",
}
_FUNCTIONS = ("cos", "exp", "fabs", "fma", "fmax", "fmin", "log", "pow", "rsqrt", "sin", "sqrt", "tanh")
_MACROS = {
    **{name: f"((uint3)(get_{of}(0), get_{of}(1), get_{of}(2)))" for name, of in _INDICES.items()},
    **{f"{name}f": name for name in _FUNCTIONS},
    "__device__": "",
    "__restrict__": "restrict",
    "__shared__": "__local",
    "__syncthreads()": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
}


def translate(source: str, filename: str) -> str:
    """Lines keep their numbers. What is outside the subset is left for the compiler to refuse."""

    def signature(match: re.Match[str]) -> str:
        params = (f"__global {param}" if "*" in param else param for param in match[2].split(","))
        return f"__kernel{match[1]}({','.join(params)})"

    body = re.sub(r"__global__([^(]*)\(([^)]*)\)", signature, source.replace('extern "C"', ""))
    prelude = "".join(f"#define {name} {value}\n" for name, value in _MACROS.items())
    return f'{prelude}#line 1 "{filename}"\n{body.replace("long long", "long")}'


def quote_lines(log: str, source: str, filename: str) -> str:
    """Put the user's line under each message, since some compilers give only its number."""
    lines = dict(enumerate(source.splitlines(), 1))
    return re.sub(rf"{re.escape(filename)}:(\d+):.*", lambda at: f"{at[0]}\n{lines.get(int(at[1]), '')}", log)
