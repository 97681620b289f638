"""Asks the compiler for kernels' parameter types, which it spells out in the name of a template."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from infinirt_core.backends.rtc.compiler import Compiler, Source
from infinirt_core.backends.rtc.names import demangle, split_list, split_params
from infinirt_core.plugin.cache import bare_code
from infinirt_core.plugin.errors import CompileError
from infinirt_core.plugin.records import ParamInfo

_INTEGERS = {"char": 8, "short": 16, "int": 32, "long": 64, "long long": 64}
_DTYPES = {
    **{name: f"int{bits}" for name, bits in _INTEGERS.items()},
    **{f"unsigned {name}": f"uint{bits}" for name, bits in _INTEGERS.items()},
    "signed char": "int8",
    "bool": "bool",
    "float": "float32",
    "double": "float64",
    "__half": "float16",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
    "_Float16": "float16",
    "__nv_bfloat16": "bfloat16",
    "__hip_bfloat16": "bfloat16",
    "hip_bfloat16": "bfloat16",
    "__nv_fp8_e4m3": "float8_e4m3fn",
    "__nv_fp8_e5m2": "float8_e5m2",
    "complex<float>": "complex64",
    "complex<double>": "complex128",
}
_VECTOR = re.compile(r"(u?)(char|short|int|long|longlong|float|double)([1-4])(?:_\d+a)?")
_HIP_VECTOR = re.compile(r"HIP_vector_type<([\w ]+), ([1-4])u>")


def find_signatures(compiler: Compiler, source: Source, symbols: Sequence[str]) -> dict[str, list[ParamInfo]]:
    """The parameters, without their sizes, of each kernel whose type can be named."""
    names = {symbol: split_params(demangle(symbol)) for symbol in symbols}
    counts = Counter(stem for stem, _ in names.values())
    code = bare_code(source.text)
    scopes = dict.fromkeys(re.findall(r"\bnamespace\s+([\w:]+)\s*\{", code))
    ways = {}
    for symbol, (stem, params) in names.items():
        # An extern "C" symbol does not show its namespace.
        others = [f"(void (*){params})0"] if params else [f"&{scope}::{stem}" for scope in scopes]
        ways[symbol] = [f"&{stem}", *others] if counts[stem] == 1 else others
    signatures = {}
    for symbol, answer in _ask(compiler, source, ways).items():
        infos = [_read(each) for each in _arguments(_arguments(demangle(answer))[0])]
        labels = _param_names(code, names[symbol][0], len(infos))
        signatures[symbol] = [replace(param, name=label) for param, label in zip(infos, labels, strict=True)]
    return signatures


def _ask(compiler: Compiler, source: Source, ways: dict[str, list[str]]) -> dict[str, str]:
    """Ask for all at once, each in the first of its ways. One that fails spoils the rest, so then halve."""
    ways = {symbol: each for symbol, each in ways.items() if each}
    probes = [f"&infinirt::signature<decltype(infinirt::params_of({each[0]}))>" for each in ways.values()]
    try:
        return dict(zip(ways, compiler.compile(source, probes, True).symbols, strict=True)) if ways else {}
    except CompileError:
        pairs = list(ways.items())
    if len(pairs) == 1:
        return _ask(compiler, source, {pairs[0][0]: pairs[0][1][1:]})
    halves = dict(pairs[: len(pairs) // 2]), dict(pairs[len(pairs) // 2 :])
    return _ask(compiler, source, halves[0]) | _ask(compiler, source, halves[1])


def _arguments(template: str) -> list[str]:
    return split_list(template[template.index("<") + 1 : template.rindex(">")])


def _read(text: str) -> ParamInfo:
    spelled, element, alignment, is_pointer = _arguments(text)
    spelled = re.sub(r"^(.*?) (const volatile|const|volatile)(?=\*)", r"\2 \1", spelled, count=1)
    dtype, lanes = _DTYPES.get(re.sub(r"^[\w:]+::(?=complex<)", "", element), ""), 1
    if vector := _VECTOR.fullmatch("uint3" if element == "dim3" else element):
        dtype, lanes = _DTYPES["unsigned " * len(vector[1]) + vector[2].replace("gl", "g l")], int(vector[3])
    elif vector := _HIP_VECTOR.fullmatch(element):
        dtype, lanes = _DTYPES.get(vector[1], ""), int(vector[2])
    info = ParamInfo(0, (), type=spelled, dtype=dtype, lanes=lanes)
    if is_pointer == "true":
        return replace(info, kinds=("pointer",), alignment=int(alignment))
    if not dtype or vector:
        return info
    return replace(info, kinds=("float",) if "float" in dtype or "complex" in dtype else ("integer",))


def _param_names(code: str, stem: str, count: int) -> list[str]:
    """Types do not hold the names, so they come from the text, if its definitions of that name agree."""
    name = re.escape(stem.partition("<")[0].rpartition("::")[2])
    found = set()
    for text in re.findall(rf"\b{name}\s*\(((?:[^(){{}};]|\([^()]*\))*)\)\s*\{{", code):
        labels = [
            re.search(r"[\w*&>][\s*&]+(\w+)\s*(?:\[.*)?(?:=.*)?$", each, re.DOTALL)
            for each in split_list(text)
        ]
        if len(labels) == count:
            found.add(tuple(label[1] if label else "" for label in labels))
    return list(found.pop()) if len(found) == 1 else [""] * count
