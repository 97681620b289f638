"""Ascend C's run-time compiler, and loading what it builds."""

from __future__ import annotations

import ctypes
import struct
from contextlib import suppress

from infinirt_ascend.acl import Acl
from infinirt_core.backends.rtc import VendorCompiler, compiler_beside
from infinirt_core.plugin.errors import Error

_RENAMED = {
    "CreateProgram": "CreateProg",
    "CompileProgram": "CompileProg",
    "DestroyProgram": "DestroyProg",
    "GetProgramLog": "GetCompileLog",
    "GetProgramLogSize": "GetCompileLogSize",
}
_ARCHITECTURE = 601
_MAGIC_OPTION, _AI_CORE_ELF = 2, 0x43554245


def find_compiler(acl: Acl, index: int) -> VendorCompiler:
    flags = []
    with suppress(Error):  # An older CANN does not tell it, and the user passes the flag.
        flags.append(f"--npu-arch=dav-{acl.get_last('aclrtGetDeviceInfo', index, _ARCHITECTURE)}")
    return compiler_beside(acl.library, "libacl_rtc.so", "aclrtc", "BinData", flags, _RENAMED)


def load_compiled(acl: Acl, image: bytes) -> int:
    option = ctypes.create_string_buffer(struct.pack("II12x", _MAGIC_OPTION, _AI_CORE_ELF))
    options = struct.pack("PN", ctypes.addressof(option), 1)
    return acl.get_last("aclrtBinaryLoadFromData", image, len(image), options)
