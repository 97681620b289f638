"""Compiles CUDA C with NVRTC. It needs no GPU."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from infinirt_core.plugin.cache import cached_build, read_entry, write_entry
from infinirt_core.plugin.errors import CompileError, UnsupportedError
from infinirt_core.plugin.library import file_identity
from infinirt_nvidia.ptx import WAIT_MARK

_PRELUDE = f'#define INFINIRT_WAIT() asm volatile("{WAIT_MARK}" ::: "memory")\n'
_SEARCH_VARIABLES = ("PYTHONPATH", "LD_LIBRARY_PATH", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")
_INTEGERS = "".join(
    f"typedef signed {name} int{bits}_t; typedef unsigned {name} uint{bits}_t;\n"
    for name, bits in (("char", 8), ("short", 16), ("int", 32), ("long", 64))
)
# NVRTC has the functions of these C headers built in, but not the files.
_HEADERS = {
    name: f"#pragma once\n{text}"
    for names, text in (
        (("stdint.h", "cstdint"), _INTEGERS + "typedef long intptr_t; typedef unsigned long uintptr_t;\n"),
        (
            ("math.h", "cmath"),
            "#define INFINITY __int_as_float(0x7f800000)\n#define NAN __int_as_float(0x7fffffff)\n",
        ),
        (("stddef.h", "cstddef", "stdio.h", "cstdio", "assert.h", "cassert", "string.h", "cstring"), ""),
    )
    for name in names
}


class Compiled(NamedTuple):
    """`cubin` is empty for a GPU that is newer than NVRTC."""

    cubin: bytes
    ptx: str


@cache
def locate() -> str:
    """The path of the NVRTC library. Finding it loads it, which is slow, so the disk cache remembers it."""
    remembered = os.fsdecode(b"".join(read_entry(_memo_key()) or ()))
    return remembered if os.path.isfile(remembered) else _load()


def _memo_key() -> list[str]:
    return ["nvrtc", sys.prefix, *(os.environ.get(name, "") for name in _SEARCH_VARIABLES)]


def _load() -> str:
    from cuda import pathfinder

    try:
        path = str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise UnsupportedError("NVRTC was not found; install this plugin with its nvrtc extra") from None
    with suppress(OSError):
        write_entry(_memo_key(), [os.fsencode(path)])
    return path


def compile_source(source: str, filename: str, architecture: int) -> Compiled:
    text = f"{_PRELUDE}#line 1 {json.dumps(filename, ensure_ascii=False)}\n{source}\n"
    # Only the front end may fuse a multiply and an add. Then the PTX fixes every rounding, and a
    # variant built from it gives the same bits.
    options = ["-std=c++17", "--ptxas-options=--fmad=false"]
    key = [file_identity(locate()), str(architecture), json.dumps(_HEADERS)]
    if "include" in source and (headers := _cuda_headers()):
        options += [f"-I{headers}", f"-I{os.path.join(headers, 'cccl')}"]
        key.append(file_identity(os.path.join(headers, "cuda_fp16.h")))
    cubin, ptx = cached_build(text, [*key, *options], lambda: _compile(text, architecture, options))
    return Compiled(cubin, ptx.decode())


@cache
def _cuda_headers() -> str | None:
    from cuda import pathfinder

    folder: str | None = pathfinder.find_nvidia_header_directory("cudart")
    return folder


def _compile(text: str, architecture: int, options: list[str]) -> tuple[bytes, bytes]:
    from cuda.bindings import nvrtc

    _load()

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0]:
            raise CompileError(f"NVRTC failed with {result[0].name}", code=int(result[0]))
        return result[-1]

    def fetch(what: str) -> bytes:
        data = bytearray(checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        if data:
            checked(getattr(nvrtc, f"nvrtcGet{what}")(program, data))
        return bytes(data)

    known = [each for each in checked(nvrtc.nvrtcGetSupportedArchs()) if each <= architecture]
    if not known:
        raise UnsupportedError(f"{locate()} no longer supports sm_{architecture}; use the nvrtc12 extra")
    target = f"sm_{architecture}" if architecture in known else f"compute_{max(known)}"
    flags = [option.encode() for option in (*options, f"-arch={target}")]
    contents, names = [each.encode() for each in _HEADERS.values()], [each.encode() for each in _HEADERS]
    program = checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", len(names), contents, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(log, code=int(status), text=log)
        return fetch("CUBIN"), fetch("PTX").rstrip(b"\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
