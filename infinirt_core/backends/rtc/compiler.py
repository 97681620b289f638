"""One wrapper for NVRTC and the compilers that share its calls, and the disk cache in front of it."""

from __future__ import annotations

import ctypes
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from infinirt_core.backends.rtc.diagnostics import check_defined, failure, tidied
from infinirt_core.backends.rtc.headers import HeaderRecord, Includes
from infinirt_core.backends.rtc.lexing import normalized, without_comments
from infinirt_core.backends.rtc.substitutes import INCLUDE_FOLDER
from infinirt_core.plugin.cache import digest_of_files, read_entry, write_entry
from infinirt_core.plugin.errors import CompileError, Error, StateError, UnsupportedError
from infinirt_core.plugin.library import Api, Library
from infinirt_core.plugin.records import ParamInfo

if TYPE_CHECKING:
    from infinirt_core.backends.rtc.device_code.trials import DeviceCode

FORCED = "--pre-include="
_PATH_FLAGS = {
    "-I": "-I",
    "--include-path": "-I",
    "-include": FORCED,
    "--pre-include": FORCED,
}
_WITH_HOST_CODE = ("-DINFINIRT_HAS_HOST_CODE", "--device-int128")
_RELOCATABLE = re.compile(r"-dc|--device-c|(?:-rdc|--relocatable-device-code)=true")
_SIGN_OF_HOST_CODE = re.compile(
    r'error: (?:cannot open source file|device-side kernel launch|identifier "cuda[A-Z])'
)
# These are for host code, or for a linker, which would find no other code to join with the source's.
_NEEDLESS_FLAGS = ("-O2", "-O3", "-dlto", "--dlink-time-opt")
_SYNONYMS = {"--gpu-architecture": "-arch", "--std": "-std", "--generate-line-info": "-lineinfo"}
_uselocale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))


def stored_params(stored: Iterable[dict[str, Any]]) -> tuple[ParamInfo, ...]:
    """Parameters from their fields as JSON gives them back."""
    return tuple([ParamInfo(**{**each, "kinds": tuple(each["kinds"])}) for each in stored])


class Reading(NamedTuple):
    """Whether a source needs the headers that nvcc includes unasked, and whether its host code must go."""

    has_implicit_headers: bool
    has_host_code: bool


class Source:
    """A text and its flags. Paths in them are made absolute at once, since the working folder may change."""

    def __init__(self, text: str, filename: str, flags: Sequence[str] = ()) -> None:
        self.text, self.filename, self.path = text, filename, os.path.abspath(filename)
        self.flags = list(_joined(flags))
        # The headers as they were when it was first compiled, and the way in which it compiled.
        self.headers: HeaderRecord | None = None
        self.reading: Reading | None = None
        self.device_code: DeviceCode | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "device_code": None}

    def encoded(self) -> bytes:
        return normalized(self.text.encode(errors="replace"))

    def definitions(self) -> bytes:
        """The flags' macros as directives. One that is undefined has no body."""
        flags = [
            each
            for name in ("-D", "-U", "--define-macro=", "--undefine-macro=")
            for each in self.values_of(name)
        ]
        return "".join(f"#define {flag.replace('=', ' ', 1)}\n" for flag in flags).encode(errors="replace")

    def values_of(self, flag: str) -> list[str]:
        return [each.removeprefix(flag) for each in self.flags if each.startswith(flag)]

    def check_unchanged(self, name: str) -> None:
        """Raise `StateError` if compiling it again, for the kernel `name`, would read other headers."""
        if self.headers and not self.headers.is_current():
            raise StateError(f"a header has changed since the module was compiled, so {name} cannot join it")

    def forced_includes(self) -> str:
        return "".join(f'#include "{path}"\n' for path in self.values_of(FORCED))

    def with_forced_includes(self, text: bytes, implied: str = "") -> bytes:
        """A form of the text after what is included before it. Its lines keep their numbers."""
        line = f"#line 1 {json.dumps(self.filename, ensure_ascii=False)}\n"
        return (self.forced_includes() + implied + line).encode(errors="replace") + text + b"\n"

    def not_overridden(self, defaults: Sequence[str]) -> list[str]:
        given = {_name_of(flag) for flag in self.flags}
        return [flag for flag in defaults if _name_of(flag) not in given]


class Built(NamedTuple):
    """What one compilation gave.

    `symbols` has the lowered name of each expression, and `log` the warnings about the user's code.
    """

    outputs: dict[str, bytes]
    symbols: list[str]
    log: str


@dataclass(frozen=True)
class Compiler:
    """The library at `path`, whose calls start with `prefix`. It is loaded only if the cache misses.

    Each of `outputs` is fetched with `<prefix>Get<output>`. `flags` apply unless the source has one of the
    same name, and `quick_flags` are added where only symbols are wanted. `folders` hold the vendor's headers.
    """

    path: str
    prefix: str
    outputs: tuple[str, ...]
    flags: tuple[str, ...] = ()
    quick_flags: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    refuses_host_code: ClassVar[bool] = True

    @cached_property
    def api(self) -> RtcApi:
        return open_api(self.path, self.prefix)

    @cached_property
    def _identity(self) -> str:
        ours = [*Path(__file__).parent.rglob("*.py"), *Path(INCLUDE_FOLDER).glob("*.h")]
        return digest_of_files([self.path, *ours], repr(self))

    def cached(
        self, source: Source, key: Sequence[str], build: Callable[[], Sequence[bytes]]
    ) -> Sequence[bytes]:
        """What `build` returns: from disk, if it ran for this source and `key`, and no header has changed."""
        folder = os.path.dirname(source.path) if "include" in source.text else ""
        key = [source.text, source.filename, folder, *source.flags, self._identity, *key]
        if (entry := read_entry(key)) is not None and (record := HeaderRecord(*entry[:2])).is_current():
            source.headers = source.headers or record
            return entry[2:]
        includes = self._includes(source)
        includes.add_implied([source.encoded(), *includes.texts.values()])
        record, outputs = includes.record(), build()
        source.headers = source.headers or record
        if includes.is_complete and record.is_current():
            with suppress(OSError):  # A read-only or full disk costs only the next compile.
                write_entry(key, [*record, *outputs])
        return outputs

    def compile(self, source: Source, expressions: Sequence[str] = (), is_quick: bool = False) -> Built:
        """Compile, or raise `CompileError`. `expressions` are addresses of kernels or variables."""
        if source.reading is None:
            # An expression's errors say nothing of how to read the source.
            built = self._find_reading(source, is_quick or bool(expressions))
            if not expressions:
                return built
        assert source.reading is not None
        return self._compile(source, source.reading, expressions, is_quick)

    def blames_only_expressions(self, error: CompileError) -> bool:
        lines = [line for line in str(error).splitlines() if "): error" in line]
        return all(line.startswith("__nv_name_map") for line in lines)

    def _find_reading(self, source: Source, is_quick: bool) -> Built:
        errors: list[CompileError] = []
        for has_host_code in self._ways_to_read(source):
            errors.clear()
            # Source that was written for a run-time compiler may define such names as `int64_t` itself.
            for reading in (Reading(True, has_host_code), Reading(False, has_host_code)):
                try:
                    built = self._compile(source, reading, (), is_quick)
                except CompileError as error:
                    errors.append(error)
                    if _SIGN_OF_HOST_CODE.search(str(error)) and not has_host_code:
                        break
                else:
                    source.reading = reading
                    return built
        raise min(errors, key=lambda each: str(each).count("error")) from None

    def _ways_to_read(self, source: Source) -> Iterator[bool]:
        """Yield False to try the source as it is, and then True to try it without its host code."""
        # NVRTC may crash as it recovers from host code's errors, so it is spared a source that must fail.
        is_hopeless = (
            self.refuses_host_code
            and "<<<" in source.text
            and self._device_code(source).catalog.surely_launches()
        )
        if not is_hopeless:
            yield False
        # With no kernel to keep, leaving out whatever is at fault would make an empty module of any text.
        texts = [source.encoded(), source.definitions(), *self._includes(source).texts.values()]
        if is_hopeless or (
            self.refuses_host_code and any(b"__global__" in without_comments(each) for each in texts)
        ):
            yield True

    def _device_code(self, source: Source) -> DeviceCode:
        from infinirt_core.backends.rtc.device_code.catalog import Catalog
        from infinirt_core.backends.rtc.device_code.trials import DeviceCode

        if source.device_code is None:
            names, includes = (source.filename, source.path), self._includes(source, True)
            source.device_code = DeviceCode(Catalog(source.encoded(), names, includes, source.definitions()))
        return source.device_code

    def _includes(self, source: Source, has_host_code: bool = False) -> Includes:
        text = f"#include <infinirt_prelude.h>\n{source.forced_includes()}".encode() + source.encoded()
        toolchain = [INCLUDE_FOLDER, *self.folders]
        return Includes(text, os.path.dirname(source.path), source.values_of("-I"), toolchain, has_host_code)

    def _compile(self, source: Source, reading: Reading, expressions: Sequence[str], is_quick: bool) -> Built:
        def attempt(includes: Includes, text: bytes, headers: Mapping[str, bytes]) -> Built:
            implied = includes.add_implied([text, *headers.values()]) if any(reading) else ""
            flags = [
                f"--pre-include={os.path.join(INCLUDE_FOLDER, 'infinirt_prelude.h')}",
                f"-DINFINIRT_IMPLICIT_HEADERS={int(reading.has_implicit_headers)}",
                *(_WITH_HOST_CODE if reading.has_host_code else ()),
                f"-DINFINIRT_INT64={'long long' if includes.has_long_long_int64 else 'long'}",
                *(flag for flag in source.flags if not flag.startswith(FORCED)),
                *source.not_overridden(self.flags + self.quick_flags if is_quick else self.flags),
                *(f"-I{folder}" for folder in (INCLUDE_FOLDER, *self.folders)),
            ]
            whole, copies = includes.in_memory(source.with_forced_includes(text, implied), headers)
            outputs = () if is_quick else self.outputs
            built = self.api.compile(whole, source.path, copies, flags, expressions, outputs, self.folders)
            if not any(map(_RELOCATABLE.fullmatch, source.flags)):
                check_defined(built.outputs.get("PTX", b""))
            return built

        if reading.has_host_code:
            return self._device_code(source).compile(expressions, attempt)
        includes = self._includes(source)
        return attempt(includes, source.encoded(), includes.texts)


class RtcApi(Api):
    def __init__(self, library: Library, prefix: str, renamed: Mapping[str, str]) -> None:
        super().__init__(library)
        self._prefix, self._renamed = prefix, renamed

    def symbol(self, name: str) -> str:
        return self._prefix + self._renamed.get(name, name)

    def error(self, status: int, call: str) -> Error:
        return CompileError(f"{call} failed with {self.text('GetErrorString', status)}", code=status)

    def compile(
        self,
        text: str,
        path: str,
        headers: Mapping[str, str],
        flags: Sequence[str],
        expressions: Sequence[str],
        outputs: Sequence[str],
        toolchain: Sequence[str] = (),
    ) -> Built:
        """Compile, or raise `CompileError`. The log omits warnings about our headers and `toolchain`'s."""

        def is_ours(file: str) -> bool:
            is_substitute = file in headers and not os.path.isabs(file)
            return is_substitute or file.startswith(
                tuple(f"{each}/" for each in (INCLUDE_FOLDER, *toolchain))
            )

        tables = len(headers), _strings([*headers.values()]), _strings([*headers])
        program = self.get("CreateProgram", text.encode(errors="replace"), os.fsencode(path), *tables)
        # Before 12.6, NVRTC leaves the thread in the C locale, where Python's files default to ASCII.
        locale = _uselocale(None)
        try:
            for expression in expressions:
                self.call("AddNameExpression", program, expression.encode())
            status = self.status("CompileProgram", program, len(flags), _strings(flags))
            log = tidied(self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace"), is_ours)
            if status:
                raise failure(log, status)
            symbols = [self.get_last("GetLoweredName", program, each.encode()) for each in expressions]
            fetched = {output: self._fetch(program, output) for output in outputs}
            return Built(fetched, [ctypes.string_at(symbol).decode() for symbol in symbols], log)
        finally:
            _uselocale(locale)
            self.call("DestroyProgram", ctypes.byref(ctypes.c_void_p(program)))

    def _fetch(self, program: int, what: str) -> bytes:
        data = ctypes.create_string_buffer(self.get_last(f"Get{what}Size", program))
        if len(data):
            self.call(f"Get{what}", program, data)
        return data.raw


@cache
def open_api(path: str, prefix: str, renamed: tuple[tuple[str, str], ...] = ()) -> RtcApi:
    try:
        # NVRTC opens this part of itself by name, which in some wheels does not lead to its own folder.
        for builtins in Path(path).parent.glob(f"lib{prefix}-builtins.so.*"):
            Library(str(builtins))
        return RtcApi(Library(path), prefix, dict(renamed))
    except OSError as error:
        raise UnsupportedError(f"the compiler did not load: {error}") from None


def _strings(texts: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*map(os.fsencode, texts)) if texts else None


def _name_of(flag: str) -> str:
    name = flag.partition("=")[0]
    return flag if "ptxas" in name else _SYNONYMS.get(name, name)


def _joined(flags: Sequence[str]) -> Iterator[str]:
    """The flags, each with its value in the same word."""
    words = iter(flags)
    for word in words:
        name, _, value = ("-I", "", word[2:].lstrip("= ")) if word.startswith("-I") else word.partition("=")
        if name in _PATH_FLAGS:
            yield _PATH_FLAGS[name] + os.path.abspath(os.path.expanduser(value or next(words, "")))
        elif word in ("-D", "-U", "-arch", "-std", "-Xptxas"):
            yield word + ("" if word in ("-D", "-U") else "=") + next(words, "")
        elif word not in _NEEDLESS_FLAGS:
            yield word
