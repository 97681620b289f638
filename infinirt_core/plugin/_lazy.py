"""Lets a package export names without importing the modules that define them."""

import sys
from collections.abc import Callable, Collection, Mapping
from importlib import import_module


def lazy_exports(package: str, names_by_module: Mapping[str, Collection[str]]) -> Callable[[str], object]:
    """Return a `__getattr__` for `package`, which imports each of its modules at the first use of a name."""

    def find(name: str) -> object:
        for module, names in names_by_module.items():
            if name in names:
                value = getattr(import_module(f"{package}.{module}"), name)
                return vars(sys.modules[package]).setdefault(name, value)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
