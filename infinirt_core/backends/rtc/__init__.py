"""Compiles kernels at run time, with NVRTC or a vendor's compiler that has the same calls.

`__all__` is part of the plugin interface. The modules in this package are private.
"""

from typing import TYPE_CHECKING

from infinirt_core.plugin._lazy import lazy_exports

__all__ = ["Compiler", "Source", "VendorCompiler", "compiler_beside", "find_nvrtc", "source_of"]

if TYPE_CHECKING:
    from infinirt_core.backends.rtc.compiler import Compiler, Source
    from infinirt_core.backends.rtc.nvrtc import find_nvrtc
    from infinirt_core.backends.rtc.portable import VendorCompiler, compiler_beside, source_of
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "compiler": ("Compiler", "Source"),
            "nvrtc": ("find_nvrtc",),
            "portable": ("VendorCompiler", "compiler_beside", "source_of"),
        },
    )
