"""Loads the plugin's own kernels."""

from __future__ import annotations

import re
from functools import cache

from infinirt_core.backends.ptx import Program, Unit, compile_unit, read_ptx
from infinirt_core.backends.rtc import Source
from infinirt_core.plugin.cache import cached_outputs
from infinirt_core.plugin.errors import CompileError
from infinirt_nvidia import kernels
from infinirt_nvidia.driver import Gpu
from infinirt_nvidia.loading import assemble, compiler_for, for_this_driver
from infinirt_nvidia.module import PtxModule, target_of


def service_kernel(gpu: Gpu, name: str, file: str = "service.ptx") -> int:
    return _service_module(gpu, file).kernel(name, True).handle


@cache
def _service_module(gpu: Gpu, file: str) -> PtxModule:
    try:
        module = PtxModule(gpu, Program(_through_the_driver(gpu, file)))
        module.load()
    except CompileError:  # The driver's compiler is absent, or turned off.
        path = (kernels.FOLDER / file).with_suffix(".cu")
        module = PtxModule(gpu, Program(compile_unit(compiler_for(gpu), Source(path.read_text(), path.name))))
    return module


def _through_the_driver(gpu: Gpu, file: str) -> Unit:
    text = (kernels.FOLDER / file).read_text()
    text = re.sub(r"\.target \S+", f".target sm_{min(gpu.architecture, 90)}", text, count=1)
    unit = read_ptx(text.encode())
    assert unit is not None
    if ".extern" not in text:  # Only the driver's loader knows its built-in functions.
        key = ["service", text, *target_of(gpu)]
        (unit.code,) = cached_outputs(key, lambda: [for_this_driver(assemble, gpu.cuda, text)])
    return unit
