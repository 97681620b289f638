"""The one implementation for runtimes that are shaped like CUDA's. A vendor's plugin is only its data:

plugin = CudaLike("acme", Runtime("acme", Search(["libacmert.so"], ["ACME_HOME"], ["/opt/acme"])))
"""

from infinirt_core.backends.cudalike.compilers import HIPRTC, Card, Rtc
from infinirt_core.backends.cudalike.library import DriverApi, NodeLayouts, OpenRuntime, Runtime, layout
from infinirt_core.plugin import errors
from infinirt_core.plugin.library import Search

__all__ = ["HIPRTC", "Card", "CudaLike", "DriverApi", "NodeLayouts", "Rtc", "Runtime", "Search", "layout"]


class CudaLike:
    """A plugin. Of several `runtimes`, the first that is installed is used."""

    def __init__(self, backend: str, *runtimes: Runtime) -> None:
        self.backend = backend
        self.runtimes = runtimes

    def __call__(self) -> object:
        reasons = []
        for runtime in self.runtimes:
            try:
                api = OpenRuntime(self.backend, runtime)
            except errors.LibraryNotFoundError as error:
                reasons.append(str(error))
            else:
                from infinirt_core.backends.cudalike.hooks import Hooks
                from infinirt_core.backends.cudalike.nodes import can_build

                if can_build(api):
                    from infinirt_core.backends.cudalike.building import BuildingHooks

                    return BuildingHooks(self.backend, api)
                return Hooks(self.backend, api)
        raise errors.LibraryNotFoundError("; ".join(dict.fromkeys(reasons)))
