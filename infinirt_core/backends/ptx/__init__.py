"""Compiles, parses and analyses PTX, for the backends that run it: the CPU and NVIDIA's GPUs.

`__all__` is part of the plugin interface. The modules in this package are private.
"""

from typing import TYPE_CHECKING

from infinirt_core.plugin._lazy import lazy_exports

__all__ = [
    "DIRECTIVE",
    "LABEL",
    "WAIT",
    "Address",
    "Analysis",
    "Function",
    "Module",
    "Program",
    "Statement",
    "Unit",
    "Variable",
    "analyse",
    "compile_unit",
    "global_accesses",
    "read_ptx",
    "unit_in",
]

if TYPE_CHECKING:
    from infinirt_core.backends.ptx.access import Analysis, global_accesses
    from infinirt_core.backends.ptx.facts import analyse
    from infinirt_core.backends.ptx.program import Program
    from infinirt_core.backends.ptx.syntax import (
        DIRECTIVE,
        LABEL,
        WAIT,
        Address,
        Function,
        Module,
        Statement,
        Variable,
    )
    from infinirt_core.backends.ptx.unit import Unit, compile_unit, read_ptx, unit_in
else:
    # A kernel that is in the disk cache needs neither the parser nor the analysis.
    __getattr__ = lazy_exports(
        __name__,
        {
            "access": ("Analysis", "global_accesses"),
            "facts": ("analyse",),
            "program": ("Program",),
            "syntax": (
                "DIRECTIVE",
                "LABEL",
                "WAIT",
                "Address",
                "Function",
                "Module",
                "Statement",
                "Variable",
            ),
            "unit": ("Unit", "compile_unit", "read_ptx", "unit_in"),
        },
    )
