"""The one implementation for runtimes that are shaped like CUDA's. A vendor's plugin is only its data:

plugin = CudaLike("acme", Runtime("acme", Search(["libacmert.so"], ["ACME_HOME"], ["/opt/acme"])))
"""

from typing import TYPE_CHECKING

from infinirt_core.backends.cudalike.compilers import HIPRTC, Card, Rtc
from infinirt_core.backends.cudalike.library import DriverApi, NodeLayouts, OpenRuntime, Runtime, layout
from infinirt_core.plugin import errors
from infinirt_core.plugin._lazy import lazy_exports
from infinirt_core.plugin.library import Search

__all__ = [
    "HIPRTC",
    "Card",
    "CudaLike",
    "DriverApi",
    "GraphCalls",
    "NodeLayouts",
    "Rtc",
    "Runtime",
    "Search",
    "asked_params",
    "layout",
    "param_of_size",
]

if TYPE_CHECKING:
    from infinirt_core.backends.cudalike.build import GraphCalls
    from infinirt_core.backends.cudalike.params import asked_params, param_of_size
else:
    # Every installed plugin imports this package, but only one whose library is present needs these names.
    __getattr__ = lazy_exports(
        __name__, {"build": ("GraphCalls",), "params": ("asked_params", "param_of_size")}
    )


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
                if runtime.nodes is not None and api.has_graph_nodes():
                    from infinirt_core.backends.cudalike.graph_hooks import RuntimeGraphHooks

                    return RuntimeGraphHooks(self.backend, api, runtime.nodes)
                from infinirt_core.backends.cudalike.hooks import RuntimeHooks

                return RuntimeHooks(self.backend, api)
        raise errors.LibraryNotFoundError("; ".join(dict.fromkeys(reasons)))
