"""Builds stand-ins for the vendors' libraries, each laid out as its vendor installs it."""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

HERE = Path(__file__).parent
IMAGE = b"axpy"


@dataclass(frozen=True)
class Install:
    """Paths are under the root that `variable` names. `others` are empty files that ship with the library.

    `compiler` has the path and the defines of its run-time compiler. With no path, that is in the library.
    """

    variable: str
    library: str
    front: str
    defines: str = ""
    driver: tuple = ()
    others: tuple = ()
    compiler: tuple = ()


def cuda_driver(path, prefix="cu"):
    return path, "driver", f"PREFIX={prefix}"


HIP = "PREFIX=hip HIP DEVICE_NAME MODULES FIVE_ARGUMENTS"
INSTALLS = {
    "amd": Install("ROCM_PATH", "lib/libamdhip64.so", "runtime", HIP),
    "ascend": Install("ASCEND_HOME_PATH", "lib64/libascendcl.so", "ascend"),
    "cambricon": Install("NEUWARE_HOME", "lib64/libcnrt.so", "cambricon", "", ("lib64/libcndrv.so", "cambricon", "CNDRV")),
    "hygon": Install("DTK_ROOT", "lib/libgalaxyhip.so.5", "runtime", HIP),
    "iluvatar": Install(
        "COREX_HOME", "lib64/libcudart.so.10.2", "runtime", "PREFIX=cuda FIVE_ARGUMENTS",
        cuda_driver("lib64/libcuda.so.1"), ("lib64/libixthunk.so",),
    ),
    "mars": Install("HPCC_PATH", "lib/libhcruntime.so", "runtime", "PREFIX=hc BARE HOST_ALLOC_FLAGS FIVE_ARGUMENTS"),
    "metax": Install(
        "MACA_PATH", "lib/libmcruntime.so", "runtime", "PREFIX=mc DEVICE_NAME MODULES HOST_ALLOC_FLAGS FIVE_ARGUMENTS"
    ),
    "moore": Install(
        "MUSA_HOME", "lib/libmusart.so", "runtime", "PREFIX=musa NO_ERROR_NAMES", cuda_driver("lib/libmusa.so.1", "mu")
    ),
    "thead": Install(
        "PPU_SDK_ROOT", "CUDA_SDK/lib64/libcudart.so", "runtime", "PREFIX=cuda TOO_MUCH_FREE",
        ("CUDA_SDK/lib64/libcuda.so.1", "driver", "PREFIX=cu PARAM_INFO"), ("lib/libhggc.so",),
    ),
}  # fmt: skip
HIPRTC = "lib/libhiprtc.so", "PREFIX=hiprtc OUTPUT=Code TARGET=--gpu-architecture=gfx90a:xnack-"
COMPILERS = {
    "amd": HIPRTC,
    "ascend": (
        "lib64/libacl_rtc.so",
        "PREFIX=aclrtc OUTPUT=BinData OWN_LANGUAGE TARGET=--npu-arch=dav-2201 CreateProgram=CreateProg "
        "CompileProgram=CompileProg DestroyProgram=DestroyProg GetProgramLog=GetCompileLog "
        "GetProgramLogSize=GetCompileLogSize",
    ),
    "cambricon": (
        "lib64/libcnrtc.so",
        "PREFIX=cnrtc OUTPUT=FatBinary OWN_LANGUAGE TARGET=--bang-mlu-arch=mtp_592 CreateProgram=CreateCode "
        "CompileProgram=CompileCode DestroyProgram=DestroyCode GetProgramLog=GetCompilationLog "
        "GetProgramLogSize=GetCompilationLogSize",
    ),
    "hygon": HIPRTC,
    "mars": ("", "COMPILER_PREFIX=hcrtc OUTPUT=Bitcode"),
    "metax": ("", "COMPILER_PREFIX=mcrtc OUTPUT=Bitcode"),
    "moore": ("lib/libmtrtc.so", "PREFIX=mtrtc OUTPUT=FatBin TARGET=--gpu-architecture=mp_89"),
    "thead": ("lib/libhgrtc.so", "PREFIX=hgrtc OUTPUT=HGBIN TARGET=--ppu-arch=ppu0015"),
}


def with_compiler(backend):
    """A backend's install with its compiler, if one is known. Most tests do without, since it is slow."""
    return replace(INSTALLS[backend], compiler=COMPILERS.get(backend, ()))


def compile_front(target, front, defines, *more):
    target.parent.mkdir(parents=True, exist_ok=True)
    flags = [
        "-shared",
        "-fPIC",
        "-pthread",
        "-Wno-unused-result",
        "-Wl,-Bsymbolic",
        f"-Wl,-soname,{target.name}",
    ]
    flags += [f"-D{define}" for define in defines.split()]
    subprocess.run(["cc", *flags, "-o", target, HERE / f"{front}_front.c", *more], check=True)
    return target


def build(install, root, defines="", flags=()):
    """Return the environment in which a plugin finds it."""
    if install.compiler:
        path, compiler_defines = install.compiler
        flags = [
            *flags,
            f'-DROOT="{root}"',
            f"-DHOST_COMPILER=\"'{sys.executable}' -I -S '{HERE}/host_compiler.py'\"",
        ]
        if path:
            compile_front(root / path, "rtc", compiler_defines, *flags)
        else:
            defines += f" {compiler_defines}"
    library = compile_front(
        root / install.library, install.front, f"{install.defines} {defines}", HERE / "engine.c", *flags
    )
    if install.driver:
        path, front, driver_defines = install.driver
        compile_front(root / path, front, driver_defines, library, "-Wl,-rpath,$ORIGIN")
    for other in install.others:
        (root / other).parent.mkdir(exist_ok=True)
        (root / other).touch()
    (root / "axpy.image").write_bytes(IMAGE)
    return {install.variable: str(root), "INFINIRT_CACHE_DIR": str(root / "cache")}
