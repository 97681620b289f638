"""The CPU with fused copies, merged launches and early launch, so that every pass runs without a GPU."""

import ctypes
import dataclasses
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import infinirt_core as rt
from infinirt_core.plugin import GATHER_ROWS, KernelVariant, Wait
from infinirt_core.plugin._threads.bodies import new_function
from infinirt_core.plugin.discovery import load_plugin

NAME = "every-pass"


@cache
def every_pass_device():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".cpp"), f"{folder}/every_pass.so"
        subprocess.run(["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-o", built, source], check=True)
        library = ctypes.CDLL(built)
    library.merge.argtypes, library.merge.restype = [ctypes.c_size_t] * 3, ctypes.c_size_t
    plugin, merged_variants = load_plugin("cpu"), {}

    def kernel_hook(name, slot_count):
        handle = new_function(ctypes.cast(library[name], ctypes.c_void_p).value, slot_count)
        return lambda device: handle

    def capabilities(device):
        claims = plugin.hooks["capabilities"](device)
        return claims | dict.fromkeys(("fused_copies", "merged_launches", "early_launch"), rt.Capability())

    def kernel_variant(device, kernel, merged, wait, rows, signals):
        if wait is Wait.AS_PLACED:
            raise rt.UnsupportedError("its author placed no wait")
        if not merged:
            return KernelVariant(kernel, 1024)  # The CPU starts nothing early, so every kernel waits.
        key = ctypes.string_at(kernel, 16), rows
        if key not in merged_variants:
            merged_variants[key] = new_function(library.merge(len(merged_variants), kernel, rows), 1)
        return KernelVariant(merged_variants[key], 1024, rows=rows)

    hooks = plugin.hooks | {
        "capabilities": capabilities,
        "kernel_variant": kernel_variant,
        "batch_kernel": kernel_hook("copy_rows", 1),
        "gather_kernel": kernel_hook("copy_few", 1 + 3 * GATHER_ROWS),
    }
    return rt.Device(dataclasses.replace(plugin, name=NAME, hooks=hooks), 0)


def open_device(name):
    return every_pass_device() if name == NAME else rt.device(name)
