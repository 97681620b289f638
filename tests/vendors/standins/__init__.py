"""Builds stand-ins for the vendors' libraries, each laid out as its vendor installs it."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
IMAGE = b"axpy"


@dataclass(frozen=True)
class Install:
    """Paths are under the root that `variable` names. `others` are empty files that ship with the library."""

    variable: str
    library: str
    front: str
    defines: str = ""
    driver: tuple = ()
    others: tuple = ()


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
        cuda_driver("CUDA_SDK/lib64/libcuda.so.1"), ("lib/libhggc.so",),
    ),
}  # fmt: skip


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
