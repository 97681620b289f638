"""Compiles the per-call path: each module that has a .pxd beside it."""

import os
import shlex
import sys
import sysconfig
from importlib.metadata import files
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

JOBS = len(os.sched_getaffinity(0))
CFLAGS = shlex.split(os.environ.get("CFLAGS", ""))  # They come again after ours, so that they win.
SOURCES = [
    declarations.with_suffix(".py")
    for declarations in sorted(Path("infinirt_core").rglob("*.pxd"))
    if declarations.with_suffix(".py").exists()
]
(DLPACK_HEADER,) = (
    file.locate() for file in files("apache-tvm-ffi") if file.match("tvm_ffi/include/dlpack/dlpack.h")
)


class BuildOnce(build_ext):
    """An editable install would build in a temporary folder, and the next build would start afresh."""

    def run(self) -> None:
        self.parallel = JOBS
        if self.editable_mode:
            self.build_lib = f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
        super().run()


# Cython's worker processes may import this file.
if __name__ == "__main__":
    setup(
        ext_modules=cythonize(
            [
                Extension(
                    ".".join(path.with_suffix("").parts),
                    [str(path)],
                    include_dirs=[str(Path(DLPACK_HEADER).parents[1])],
                    extra_compile_args=["-O2", "-g0", "-fno-plt", *CFLAGS],
                )
                for path in SOURCES
            ],
            build_dir="build/cython",
            nthreads=JOBS,
            compiler_directives={
                "language_level": 3,
                "auto_pickle": False,
                # Plain C methods, which the interpreter calls fastest, with signatures that help() can read.
                "binding": False,
                "embedsignature": True,
                "embedsignature.format": "clinic",
            },
        ),
        cmdclass={"build_ext": BuildOnce},
    )
