"""NVIDIA GPUs for infinirt. It needs only the driver; compiling CUDA C needs NVRTC too."""

from importlib import import_module

from infinirt_nvidia.driver import load_driver


def plugin() -> object:
    load_driver()
    return import_module("infinirt_nvidia.hooks")
