"""PyTorch's part in our captures, for a release that lacks what the recorder needs."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch.overrides import TorchFunctionMode

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.storages import tensors_in
from infinirt_core.plugin.arrays import CaptureSite

# What our own work asks of a tensor that it is given, and the views that a program takes for it.
_HARMLESS = {"detach", "__get__", "__getitem__", "view"}


class Refuser(TorchFunctionMode):  # type: ignore[misc]
    """A `Watcher` that uses only PyTorch's public names. It lets our own work pass, and none of PyTorch's."""

    def __init__(self) -> None:
        self._watching = ExitStack()

    def begin(self, site: CaptureSite) -> None:
        self._site = site
        if not site.is_relaxed:
            self._watching.enter_context(self)

    def begin_native(self) -> int:
        return 0

    def end_native(self, has_succeeded: bool) -> None:
        pass

    def end(self) -> None:
        self._watching.close()

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if name == "__setitem__" or (tensors_in([result]) and name not in _HARMLESS):
            self._site.refuse(f"torch's {name} cannot be captured, since {compat.OBSTACLE}")
        return result
