"""The other vendors' run-time compilers, which take NVRTC's calls but not its flags."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from infinirt_core.backends.rtc.compiler import (
    FORCED,
    Built,
    Compiler,
    Reading,
    RtcApi,
    Source,
    open_api,
    stored_params,
)
from infinirt_core.backends.rtc.names import address_of, demangle
from infinirt_core.backends.rtc.signatures import find_signatures
from infinirt_core.backends.rtc.substitutes import INCLUDE_FOLDER
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_core.plugin.library import Library
from infinirt_core.plugin.records import ParamInfo

_PROGRAM_CALLS = ("CreateProgram", "CompileProgram", "DestroyProgram", "GetProgramLog", "GetProgramLogSize")
_NAME_CALLS = ("AddNameExpression", "GetLoweredName")


def source_of(text: str, filename: str, options: Sequence[str]) -> Source:
    """A source that finds the headers beside it, though its compiler works on a copy elsewhere."""
    beside = [f"-I{os.path.dirname(os.path.abspath(filename))}"] if re.search(r'include\s*"', text) else []
    return Source(text, filename, [*beside, *options])


def copy_rows_source() -> Source:
    """The source of `copy_rows`, which is the `batch_kernel` hook's kernel."""
    return Source(Path(INCLUDE_FOLDER, "infinirt_copy_rows.h").read_text(), "copy_rows.cu")


@dataclass(frozen=True)
class VendorCompiler(Compiler):
    """A compiler with one output, the image. It adds nothing to a source, so it suits any language.

    `renamed` pairs NVRTC's calls with its own. `device` tells apart, for the cache, the devices that it
    compiles for without being told.
    """

    renamed: tuple[tuple[str, str], ...] = ()
    device: str = ""
    refuses_host_code = False

    @cached_property
    def api(self) -> RtcApi:
        return open_api(self.path, self.prefix, self.renamed)

    def calls(self) -> list[str]:
        return [*_PROGRAM_CALLS, f"Get{self.outputs[0]}", f"Get{self.outputs[0]}Size"]

    def check(self) -> None:
        """Raise `UnsupportedError` unless the library loads and has every call."""
        for claim in self.api.lacking({"compile": self.calls()}).values():
            raise UnsupportedError(f"{self.path}: {claim.reason}")

    def image(self, source: Source, expressions: Sequence[str] = ()) -> bytes:
        """Compile, or take the image from the cache. A fault in the source raises `CompileError`."""
        key = ["image", *expressions]
        return self.cached(source, key, lambda: [*self.compile(source, expressions).outputs.values()])[0]

    def _surroundings(self, source: Source, is_implicit: bool) -> tuple[str, dict[str, str], list[str]]:
        """The whole text, the headers in memory, and the last flags."""
        return source.with_forced_includes(source.encoded()).decode(), {}, []

    def _compile(self, source: Source, reading: Reading, expressions: Sequence[str], is_quick: bool) -> Built:
        text, headers, last = self._surroundings(source, reading.has_implicit_headers)
        flags = [flag for flag in source.flags if not flag.startswith(FORCED)]
        flags += source.not_overridden(self.flags)
        outputs = () if is_quick else self.outputs
        return self.api.compile(text, source.path, headers, [*flags, *last], expressions, outputs)


def compiler_beside(
    runtime: Library, pattern: str, prefix: str, output: str, flags: Sequence[str], renamed: Mapping[str, str]
) -> VendorCompiler:
    """Load the compiler in the file like `pattern` that ships with a runtime, or raise `UnsupportedError`."""
    for path in runtime.companions(pattern):
        compiler = VendorCompiler(path, prefix, (output,), tuple(flags), renamed=tuple(renamed.items()))
        compiler.check()
        return compiler
    raise UnsupportedError(f"no {pattern} ships with {runtime.file}")


@dataclass(frozen=True)
class CudaCompiler(VendorCompiler):
    """A compiler that takes CUDA C, and tells the symbols and parameters of kernels."""

    def calls(self) -> list[str]:
        return [*super().calls(), *_NAME_CALLS]

    def describe(self, source: Source, name: str) -> tuple[str, tuple[ParamInfo, ...]]:
        """A kernel's symbol and parameters, by its C++ name. An unknown name raises `CompileError`."""

        def ask() -> list[bytes]:
            sizes = f"&infinirt::signature<decltype(infinirt::sizes_of({address_of(name)}))>"
            symbol, answer = self.compile(source, [address_of(name), sizes], True).symbols
            counts = [int(each) for each in re.findall(r"\d+", demangle(answer))]
            typed = find_signatures(self, source, [symbol]).get(symbol, [ParamInfo(0)] * len(counts))
            params = [asdict(replace(info, size=size)) for info, size in zip(typed, counts, strict=True)]
            return [symbol.encode(), json.dumps(params).encode()]

        symbol, params = self.cached(source, ["kernel", name], ask)
        return symbol.decode(), stored_params(json.loads(params))

    def _surroundings(self, source: Source, is_implicit: bool) -> tuple[str, dict[str, str], list[str]]:
        return cuda_prelude() + super()._surroundings(source, is_implicit)[0], {}, []


def cuda_prelude() -> str:
    return "#define INFINIRT_WAIT()\n" + Path(INCLUDE_FOLDER, "infinirt_signatures.h").read_text()
