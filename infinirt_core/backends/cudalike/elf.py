"""What a GPU's ELF image says of its kernels."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from infinirt_core.backends.cudalike.messagepack import unpack
from infinirt_core.plugin import SLOT_BYTES, ParamInfo
from infinirt_core.plugin.errors import CompileError
from infinirt_core.plugin.library import is_whole_elf

_CUDA, _AMDGPU = 190, 224
_NOTE, _WRITABLE_MEMORY, _AMDGPU_METADATA = 7, 3, 32
_SECTION, _NOTE_HEAD = struct.Struct("<IIQ8xQQ"), struct.Struct("<III")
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
    """Read an image of any format. An ELF that is cut short or damaged raises `CompileError`."""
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
    for section in sections:
        place = section.start
        while section.kind == _NOTE and place < section.start + section.size:
            name_size, size, kind = _NOTE_HEAD.unpack_from(image, place)
            start = place + _NOTE_HEAD.size + name_size + -name_size % 4
            place = start + size + -size % 4
            if kind != _AMDGPU_METADATA:
                continue
            for kernel in unpack(image[start : start + size])["amdhsa.kernels"]:
                given = [each for each in kernel.get(".args", ()) if "hidden_" not in each[".value_kind"]]
                params = tuple(map(_amd_param, given))
                yield kernel[".name"], KernelFacts(params, kernel[".max_flat_workgroup_size"])


def _amd_param(argument: dict[str, Any]) -> ParamInfo:
    size = argument[".size"]
    if argument[".value_kind"] == "global_buffer":
        return ParamInfo(size, ("pointer",))
    return ParamInfo(size) if size <= SLOT_BYTES else ParamInfo(size, ())
