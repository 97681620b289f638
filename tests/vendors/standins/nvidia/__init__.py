"""Builds a stand-in for NVIDIA's driver, on which the real plugin runs with no GPU.

It is compiled against the installed `cuda.h`, so its signatures and constants are NVIDIA's, and it exports only
the calls that `cudaTypedefs.h` dates from its version or before.
"""

import os
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
PARTS = ["contexts", "memory", "streams", "capture", "work", "modules", "kernels", "graphs", "executables"]
PTX_MARK = '-DPTX_MARK="// The PTX of this cubin:"'
# The variable that tells tests which stand-in they run over.
MACHINE_VARIABLE = "STANDIN_NVIDIA"


@dataclass(frozen=True)
class Machine:
    version: int
    architecture: int
    device_count: int
    device_mib: int = 4096


MACHINES = {
    "cuda13.0-sm90": Machine(13000, 90, 2),
    "cuda12.8-sm80": Machine(12080, 80, 1),
    "cuda12.2-sm80": Machine(12020, 80, 1),
}


def installed(pattern):
    """The files of NVIDIA's wheels that match, in the order of `sys.path`."""
    return [path for site in sys.path for path in sorted(Path(site, "nvidia").glob(pattern))]


def link(target, *arguments):
    target.parent.mkdir(parents=True, exist_ok=True)
    flags = [
        "-shared",
        "-fPIC",
        "-pthread",
        "-Wl,-Bsymbolic,-z,lazy",
        "-Werror=implicit-function-declaration",
    ]
    subprocess.run(["cc", *flags, "-o", target, *arguments], check=True)
    return target


def dated_symbols(include):
    """Each call's name, the version that added it, and the symbol of that version, oldest first."""
    versions = defaultdict(set)
    for name, version in re.findall(r"\*PFN_(cu\w+)_v(\d+)\)", (include / "cudaTypedefs.h").read_text()):
        versions[name].add(int(version))
    return [
        (name, since, name + f"_v{place}" * (place > 1))
        for name, known in versions.items()
        for place, since in enumerate(sorted(known), 1)
    ]


def build_driver(machine, root):
    include = installed("*/include/cuda.h")[0].parent
    symbols = [row for row in dated_symbols(include) if row[1] <= machine.version]
    errors = re.findall(r"^\s+(CUDA_SUCCESS|CUDA_ERROR_\w+)\s+=", (include / "cuda.h").read_text(), re.M)
    (root / "tables.h").write_text(
        "static const struct { CUresult code; const char* name; } ERRORS[] = {\n"
        + "".join(f'{{{name}, "{name}"}},\n' for name in errors)
        + "};\nstatic const struct { const char* name; int since; const char* symbol; } SYMBOLS[] = {\n"
        + "".join(f'{{"{name}", {since}, "{symbol}"}},\n' for name, since, symbol in symbols)
        + "};\n"
    )
    exported = "".join(f"{symbol}; " for *_, symbol in symbols)
    (root / "exports").write_text(f"{{ global: {exported}standin_*; local: *; }};")
    # As one unit, cuda.h is read once.
    (root / "libcuda.c").write_text("".join(f'#include "{HERE / part}.c"\n' for part in PARTS))
    return link(
        root / "lib/libcuda.so.1",
        *(f"-D{name.upper()}={value}" for name, value in vars(machine).items()),
        *(PTX_MARK, f"-I{include}", f"-I{root}", root / "libcuda.c", HERE.parent / "engine.c"),
        *("-Wl,-soname,libcuda.so.1", f"-Wl,--version-script={root / 'exports'}"),
    )


def build_runtime(driver):
    headers = ("cu13/include/cuda_runtime_api.h", "cu13/include/crt")
    includes = [f"-I{installed(pattern)[0].parent}" for pattern in headers]
    return link(
        driver.with_name("libstandin_runtime.so"), *includes, HERE / "cudart.c", HERE / "cublas.c", driver
    )


def wrap_compilers(site):
    """Lay nvrtc.c out as each installed NVRTC's wheel is."""
    for real in installed("*/lib/libnvrtc.so.1?"):
        wheel = site / real.parents[1].relative_to(real.parents[3])
        if wheel.exists():
            continue
        needs_real = ["-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}"]
        link(wheel / "lib" / real.name, PTX_MARK, f'-DREAL="{real}"', HERE / "nvrtc.c", *needs_real)
        for builtins in real.parent.glob("libnvrtc-builtins.so.*"):
            (wheel / "lib" / builtins.name).symlink_to(builtins)
    # ptxas is looked for beside NVRTC.
    for tools in installed("*/bin"):
        if not (place := site / tools.relative_to(tools.parents[2])).exists():
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(tools)


def build(name, root, has_runtime=False):
    """Return the variables with which a process has this one of `MACHINES` for its NVIDIA driver.

    If it `has_runtime`, a CUDA 13 build of PyTorch runs there too, though its kernels compute nothing.
    """
    site = root / "site"
    site.mkdir(parents=True)
    (site / "standin_jit.py").symlink_to(HERE / "jit.py")
    wrap_compilers(site)
    (site / "cupy.py").write_text("raise ModuleNotFoundError('CuPy does not run on the stand-in driver')")
    driver = build_driver(MACHINES[name], root)
    ahead = {"PYTHONPATH": site, "LD_LIBRARY_PATH": driver.parent}
    if has_runtime:
        ahead["LD_PRELOAD"] = build_runtime(driver)
    return {
        MACHINE_VARIABLE: name,
        "INFINIRT_NVIDIA_LIBRARY": str(driver),
        "INFINIRT_CUPTI_LIBRARY": str(
            link(driver.with_name("libstandin_cupti.so"), HERE / "cupti.c", driver)
        ),
        "INFINIRT_CACHE_DIR": str(root / "cache"),
        **{
            key: os.pathsep.join(filter(None, [str(path), os.environ.get(key)]))
            for key, path in ahead.items()
        },
    }
