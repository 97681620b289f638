"""What a GPU's ELF image says of its kernels."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from infinirt_core.backends.cudalike.params import param_of_size
from infinirt_core.plugin import ParamInfo
from infinirt_core.plugin.errors import CompileError
from infinirt_core.plugin.library import is_whole_elf

_CUDA, _AMDGPU = 190, 224
_NOTE, _WRITABLE_MEMORY, _AMDGPU_METADATA = 7, 3, 32
_SECTION, _NOTE_HEAD = struct.Struct("<IIQ8xQQ"), struct.Struct("<III")
# What `hipcc --genco` writes: this mark, a count, and each entry's offset, size and name.
_BUNDLE, _BUNDLE_ENTRY = b"__CLANG_OFFLOAD_BUNDLE__", struct.Struct("<QQQ")
# Writable sections that hold none of the program's variables.
_STATELESS = (b".dynamic", b".relro_padding", b".nv.shared")
_SERVICES = (b"printf", b"malloc", b"hostcall", b"hidden_heap")


class KernelFacts(NamedTuple):
    params: tuple[ParamInfo, ...]
    max_threads: int


class ImageFacts(NamedTuple):
    """Without `has_state`, its kernels have no variables and print nothing. `kernels` are by symbol."""

    has_state: bool
    kernels: dict[str, KernelFacts]


class _Section(NamedTuple):
    name: bytes
    kind: int
    flags: int
    start: int
    size: int


def read_image(image: bytes) -> ImageFacts:
    """Read an image of any format. An ELF or a bundle that is cut short or damaged raises `CompileError`."""
    if image.startswith(_BUNDLE):
        parts = [read_image(part) for part in _bundled(image) if part]
        kernels = {symbol: facts for part in parts for symbol, facts in part.kernels.items()}
        return ImageFacts(not parts or any(part.has_state for part in parts), kernels)
    machine = int.from_bytes(image[18:20], "little") if image.startswith(b"\x7fELF") else 0
    if machine not in (_CUDA, _AMDGPU):
        return ImageFacts(True, {})
    if not is_whole_elf(image):
        raise CompileError("the image is an ELF file that was cut short")
    try:
        sections = _sections(image)
        kernels = dict(_amd_kernels(image, sections)) if machine == _AMDGPU else {}
    except (LookupError, TypeError, ValueError, struct.error) as error:
        raise CompileError(f"the image is a damaged ELF file: {error!r}") from None
    has_variables = any(_holds_variables(image, section) for section in sections)
    return ImageFacts(has_variables or any(name in image for name in _SERVICES), kernels)


def _bundled(image: bytes) -> Iterator[bytes]:
    """A bundle's image for each target. The host's is empty."""
    place = len(_BUNDLE) + 8
    for _ in range(int.from_bytes(image[len(_BUNDLE) : place], "little")):
        entry = image[place : place + _BUNDLE_ENTRY.size].ljust(_BUNDLE_ENTRY.size, b"\xff")
        start, size, name_size = _BUNDLE_ENTRY.unpack(entry)
        place += _BUNDLE_ENTRY.size + name_size
        if max(place, start + size) > len(image) or (size and start < place):
            raise CompileError("the image is a bundle that was cut short or damaged")
        yield image[start : start + size]


def _sections(image: bytes) -> list[_Section]:
    table, stride, count, names = struct.unpack_from("<Q10xHHH", image, 40)
    rows = [_SECTION.unpack_from(image, table + stride * index) for index in range(count)]
    starts = [rows[names][3] + row[0] for row in rows]
    return [_Section(image[at : image.index(0, at)], *row[1:]) for at, row in zip(starts, rows, strict=True)]


def _holds_variables(image: bytes, section: _Section) -> bool:
    if section.name == b".bss" and section.size == 1 and b"__hip_cuid_" in image:
        return False  # The byte that marks each unit.
    is_writable = section.flags & _WRITABLE_MEMORY == _WRITABLE_MEMORY
    return is_writable and section.size > 0 and not section.name.startswith(_STATELESS)


def _amd_kernels(image: bytes, sections: list[_Section]) -> Iterator[tuple[str, KernelFacts]]:
    import msgpack  # Only AMD's images need it.

    for section in sections:
        place = section.start
        while section.kind == _NOTE and place < section.start + section.size:
            name_size, size, kind = _NOTE_HEAD.unpack_from(image, place)
            start = place + _NOTE_HEAD.size + name_size + -name_size % 4
            place = start + size + -size % 4
            if kind != _AMDGPU_METADATA:
                continue
            for kernel in msgpack.unpackb(image[start : start + size])["amdhsa.kernels"]:
                given = [each for each in kernel.get(".args", ()) if "hidden_" not in each[".value_kind"]]
                params = tuple(map(_amd_param, given))
                yield kernel[".name"], KernelFacts(params, kernel[".max_flat_workgroup_size"])


def _amd_param(argument: dict[str, Any]) -> ParamInfo:
    size = argument[".size"]
    return (
        ParamInfo(size, ("pointer",)) if argument[".value_kind"] == "global_buffer" else param_of_size(size)
    )
