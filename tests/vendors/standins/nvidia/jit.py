"""The stand-in driver's compiler. It refuses what the driver would, and has the CPU backend compile the rest.

modules.c calls these functions with addresses, and takes their results for statuses. The stand-in's cubins have
their PTX after their end, where nvrtc.c and `assemble` put it.
"""

import ctypes
import functools
import os
import re
import struct
from ctypes import c_char_p, c_int, c_long, c_size_t, c_uint, c_ushort, c_void_p

import llvmlite.binding as llvm

from infinirt_core.backends.cpu.compiler.flatten import Flattened
from infinirt_core.backends.cpu.compiler.instructions import refusals
from infinirt_core.backends.cpu.compiler.layouts import ThreadLayout
from infinirt_core.backends.cpu.module import CpuModule
from infinirt_core.backends.ptx.program import Program
from infinirt_core.backends.ptx.unit import read_ptx
from infinirt_core.plugin.errors import CompileError

INVALID_IMAGE, NO_BINARY_FOR_GPU, INVALID_PTX, UNSUPPORTED_PTX_VERSION = 200, 209, 218, 222
JIT_COMPILATION_DISABLED, NOT_FOUND = 223, 500
MOST_PARAMS = 512
ELF, FATBIN = b"\x7fELF", b"\x50\xed\x55\xba"
# The offsets of its two tables, and the size and count of each one's entries.
ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")
# Until CUDA 12.5 and again from 13.0, the minor versions of CUDA and PTX are the same.
IRREGULAR_PTX = {(12, 6): (8, 5), (12, 7): (8, 6), (12, 8): (8, 7), (12, 9): (8, 8)}
SET_CONDITIONAL = "cudaGraphSetConditional"

driver, libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)
libc.malloc.restype = c_void_p
PTX_MARK = c_char_p.in_dll(driver, "standin_ptx_mark").value
ARCHITECTURE = c_int.in_dll(driver, "standin_architecture").value
CUDA = divmod(c_int.in_dll(driver, "standin_version").value // 10, 100)
NEWEST_PTX = IRREGULAR_PTX.get(CUDA, (CUDA[0] - 4, CUDA[1]))
llvm.add_symbol(f"infinirt_{SET_CONDITIONAL}", ctypes.cast(driver.standin_set_conditional, c_void_p).value)

# A module's number is its place here, from one. Code stays loaded, since queued work may still name it.
modules = [None]


class Log(ctypes.Structure):
    _fields_ = (("text", c_void_p), ("size", c_size_t))


class Compiled(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("body", "cooperative_body")),
        *((name, c_uint) for name in ("most_threads", "static_shared", "count")),
        *((name, c_ushort * MOST_PARAMS) for name in ("sizes", "offsets")),
    )


class Refusal(Exception):
    """Its arguments are a status and the text for the log."""


class Module(CpuModule):
    def __init__(self, unit):
        self.unit = unit
        super().__init__(Program(unit))

    def _admit(self, unit, symbol):
        """`compile_kernel` decides that, since the stand-in has a service that the CPU lacks."""

    def body(self, symbol, is_cooperative):
        self.kernel(symbol)
        layout = ThreadLayout("any", has_few_threads=True, is_cooperative=is_cooperative)
        return c_void_p.from_address(self.specialize(self.unit, symbol, layout)).value


def logging_refusals(function):
    @functools.wraps(function)
    def call(log_address, *arguments):
        try:
            function(*arguments)
        except Refusal as refusal:
            status, text = refusal.args
            if (log := Log.from_address(log_address)).size:
                message = text.encode()[: log.size - 1] + b"\0"
                ctypes.memmove(log.text, message, len(message))
            return status
        return 0

    return call


def header_of(ptx):
    """Its version, its target, and whether it is for that target alone."""
    found = re.search(rb"\.version\s+(\d+)\.(\d+).*?\.target\s+sm_(\d+)(a?)", ptx, re.DOTALL)
    if found is None:
        raise Refusal(INVALID_IMAGE, "it is neither a cubin nor PTX")
    return (int(found[1]), int(found[2])), int(found[3]), bool(found[4])


def check_ptx(ptx):
    version, target, is_specific = header_of(ptx)
    if os.environ.get("CUDA_DISABLE_PTX_JIT") == "1":
        raise Refusal(JIT_COMPILATION_DISABLED, "")
    if version > NEWEST_PTX:
        raise Refusal(UNSUPPORTED_PTX_VERSION, f"PTX {version} is newer than {NEWEST_PTX}")
    if target > ARCHITECTURE or (is_specific and target != ARCHITECTURE):
        raise Refusal(INVALID_PTX, f"PTX for sm_{target} does not compile for sm_{ARCHITECTURE}")
    if b"griddepcontrol" in ptx and (target < 90 or version < (7, 8)):
        raise Refusal(INVALID_PTX, "griddepcontrol needs sm_90 and PTX 7.8")


def check_cubin(ptx):
    """A cubin loads on later minor versions of its architecture, and on any driver of its major version."""
    version, target, is_specific = header_of(ptx)
    if version[0] > NEWEST_PTX[0]:
        raise Refusal(INVALID_IMAGE, "the cubin is of a later CUDA")
    if (
        target // 10 != ARCHITECTURE // 10
        or target > ARCHITECTURE
        or (is_specific and target != ARCHITECTURE)
    ):
        raise Refusal(NO_BINARY_FOR_GPU, f"the cubin is for sm_{target}")


def ptx_after_cubin(image):
    programs, sections, *sizes = ELF_HEADER.unpack(ctypes.string_at(image, ELF_HEADER.size))
    end = max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3], ELF_HEADER.size)
    if libc.strncmp(c_void_p(image + end), PTX_MARK, len(PTX_MARK)):
        return None
    return ctypes.string_at(image + end + len(PTX_MARK))


def unit_of(ptx):
    try:
        return read_ptx(ptx)
    except CompileError as error:
        raise Refusal(INVALID_PTX, str(error)) from None


@logging_refusals
def load(image, number, *_):
    magic = ctypes.string_at(image, len(ELF))
    if magic not in (ELF, FATBIN):
        check_ptx(ptx := ctypes.string_at(image))
    elif magic == ELF and (ptx := ptx_after_cubin(image)):
        check_cubin(ptx)
    elif c_int.in_dll(driver, "standin_skips_machine_code").value:
        return
    else:
        raise Refusal(NO_BINARY_FOR_GPU, "the stand-in cannot run machine code")
    modules.append(module := Module(unit_of(ptx)))
    c_long.from_address(number).value = modules.index(module)


@logging_refusals
def assemble(text, image, size, *_):
    check_ptx(ptx := ctypes.string_at(text))
    unit_of(ptx)
    ptx = re.sub(rb"(\.target\s+sm_)\d+", rb"\g<1>%d" % ARCHITECTURE, ptx, count=1)
    cubin = (ELF + b"\2").ljust(ELF_HEADER.size, b"\0") + PTX_MARK + ptx + b"\0"
    c_void_p.from_address(image).value = ctypes.memmove(libc.malloc(len(cubin)), cubin, len(cubin))
    c_size_t.from_address(size).value = len(cubin)


def compile_kernel(number, name, answer, *_):
    module, symbol, compiled = modules[number], c_char_p(name).value.decode(), Compiled.from_address(answer)
    parsed = module.unit.parsed
    if (kernel := parsed.kernels.get(symbol)) is None:
        return NOT_FOUND
    compiled.most_threads, compiled.count = module.unit.describe(symbol).max_threads, len(kernel.params)
    end = 0
    for place, param in enumerate(kernel.params):
        compiled.offsets[place], compiled.sizes[place] = end + -end % param.alignment, param.size
        end = compiled.offsets[place] + param.size
    if all(SET_CONDITIONAL in reason for _, reason in refusals(parsed, kernel)):
        compiled.static_shared = Flattened(parsed, kernel).shared_bytes if ".shared" in module.unit.ptx else 0
        compiled.body = module.body(symbol, is_cooperative=False)
    return 0


def compile_cooperative(number, name, answer, *_):
    body = modules[number].body(c_char_p(name).value.decode(), is_cooperative=True)
    Compiled.from_address(answer).cooperative_body = body
    return 0


def find_variable(number, name, address, size, *_):
    module, symbol = modules[number], c_char_p(name).value.decode()
    if symbol not in module.unit.variables:
        return NOT_FOUND
    c_size_t.from_address(address).value, c_size_t.from_address(size).value = module.variable(symbol)
    return 0
