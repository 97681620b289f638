"""Builds CUDA C into a shared object with the system's C++ compiler."""

from __future__ import annotations

import itertools
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from infinirt_core.backends.cpu.toolchain import find_compiler
from infinirt_core.plugin.cache import bare_code, cached_build
from infinirt_core.plugin.errors import CompileError, UnsupportedError
from infinirt_core.plugin.library import file_identity

_INCLUDE = Path(__file__).with_name("include")
_FLAGS = (
    *("-std=c++17", "-O3", "-march=native", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *("-fno-math-errno", "-fno-exceptions", "-fopenmp-simd", "-Wno-unknown-pragmas", "-Wno-psabi"),
    *("-I", str(_INCLUDE), "-include", "infinirt_cpu.h", "-iquote", "."),
)
_SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")
_START = "infinirt_source_starts_here"
_NEEDS_A_GPU = re.compile(
    r"\b(__syncthreads\w*|__syncwarp|__shfl\w*|__ballot\w*|__(?:any|all|match_\w+|reduce_\w+)_sync|__activemask"
    r"|cooperative_groups|extern(?=\s+(?:__attribute__\S*\s+)?static thread_local))\b"
)
_STRUCTURE = re.compile(
    r"\bnamespace\s+([\w:]+)\s*\{|[{};]|\btemplate\b|\bINFINIRT_KERNEL\b[^;{(]*?(\w+)\s*\("
)
_STATE_SYMBOL = re.compile(
    r"^(?!\S*infinirt)(?:\S+ [bBdDuvV]|(?:printf|puts|putchar|__printf_chk|malloc) U)", re.M
)


def compile_source(source: str, filename: str) -> bytes:
    compiler = find_compiler()
    if "include" in source and any(map(os.environ.get, _SEARCH_VARIABLES)):
        return _build(compiler, source, filename)  # Even a <header> may be the user's own.
    key = [*compiler, file_identity(compiler[0]), *_FLAGS, *_unchanging_inputs()]
    return cached_build(source, key, lambda: [_build(compiler, source, filename)])[0]


@cache
def _unchanging_inputs() -> list[str]:
    """Our headers, this file, and the processor that -march=native builds for."""
    with open("/proc/cpuinfo") as lines:
        first = itertools.takewhile(str.strip, lines)
        processor = [line for line in first if re.match(r"model|flags|Features|CPU (part|impl)", line)]
    return [*processor, *(path.read_text() for path in (*sorted(_INCLUDE.glob("*.h")), Path(__file__)))]


def _build(compiler: list[str], source: str, filename: str) -> bytes:
    located = f"#line 1 {json.dumps(filename, ensure_ascii=False)}\n{source}\n\n"
    _refuse_gpu_only(bare_code(source), only="cooperative_groups")
    expanded = _run(
        [*compiler, *_FLAGS, "-E", "-P", "-x", "c++", "-"], f"{_START}\n{located}", source, filename
    )
    code = bare_code(expanded.partition(_START)[2])
    _refuse_gpu_only(code)
    names = list(dict.fromkeys(_kernel_names(code)))
    exports = [f"INFINIRT_EXPORT({number}, ::{name})" for number, name in enumerate(names)]
    exports.append(f'INFINIRT_PUBLIC const char* infinirt_names() {{ return "{" ".join(names)}"; }}')
    defines = ["-DINFINIRT_KERNEL=", *["-DINFINIRT_MAY_TRAP"] * ("__trap" in code)]
    with tempfile.TemporaryDirectory() as folder:
        unlinked, linked = os.path.join(folder, "module.o"), os.path.join(folder, "module.so")
        text = located + '#line 1 "<kernel exports>"\n' + "\n".join(exports)
        _run([*compiler, *_FLAGS, *defines, "-c", "-o", unlinked, "-x", "c++", "-"], text, source, filename)
        stateless = not _STATE_SYMBOL.search(_run(["nm", "-P", unlinked]))
        marks = ["-Wl,--defsym=infinirt_stateless=infinirt_names"] * stateless
        _run([*compiler, "-shared", "-Wl,--no-undefined", "-Wl,--as-needed", *marks, "-o", linked, unlinked])
        return Path(linked).read_bytes()


def _refuse_gpu_only(code: str, only: str = "") -> None:
    found = sorted({name for name in _NEEDS_A_GPU.findall(code) if not only or name == only})
    if found:
        names = ", ".join(found).replace("extern", "extern __shared__")
        raise UnsupportedError(f"the CPU runs a block's threads one after another, so it cannot run {names}")


def _kernel_names(code: str) -> Iterator[str]:
    """The qualified names of the kernels that are not templates."""
    scopes: list[str] = []
    in_template = False
    for token in _STRUCTURE.finditer(code):
        if token[2]:
            if not in_template:
                yield "::".join([*filter(None, scopes), token[2]])
            continue
        in_template = token[0] == "template"
        if token[0].endswith("{"):
            scopes.append(token[1] or "")
        elif token[0] == "}" and scopes:
            scopes.pop()


def _run(command: list[str], text: str = "", source: str = "", filename: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise CompileError(
            _with_source_lines(done.stderr, source, filename), code=done.returncode, text=done.stderr
        )
    return done.stdout


def _with_source_lines(log: str, source: str, filename: str) -> str:
    """The compiler reads from a pipe, so it cannot quote the line that it blames."""
    lines = source.splitlines()

    def quote(error: re.Match[str]) -> str:
        return "\n    ".join([error[0], *lines[int(error[1]) - 1 : int(error[1])]])

    return re.sub(rf"(?m)^{re.escape(filename)}:(\d+):.*error.*", quote, log)
