"""Compiles the per-call path: each module that has a .pxd beside it."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

JOBS = len(os.sched_getaffinity(0))
SOURCES = [
    declarations.with_suffix(".py")
    for declarations in sorted(Path("infinirt_core").rglob("*.pxd"))
    if declarations.with_suffix(".py").exists()
]

setup(
    ext_modules=cythonize(
        [
            Extension(
                ".".join(path.with_suffix("").parts),
                [str(path)],
                extra_compile_args=["-O2", "-g0", "-fno-plt"],
            )
            for path in SOURCES
        ],
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "auto_pickle": False,
            # Plain C methods, which the interpreter calls fastest, with signatures that help() can read.
            "binding": False,
            "embedsignature": True,
            "embedsignature.format": "clinic",
        },
    ),
    options={"build_ext": {"parallel": JOBS}},
)
