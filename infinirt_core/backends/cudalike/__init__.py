"""The one implementation for runtimes that are shaped like CUDA's. A vendor's plugin is only its data:

plugin = CudaLike("acme", Runtime("acme", Search(["libacmert.so"], ["ACME_HOME"], ["/opt/acme"])))
"""

from infinirt_core.backends.cudalike.runtime import CudaLike, DriverApi, Runtime
from infinirt_core.plugin.library import Search

__all__ = ["CudaLike", "DriverApi", "Runtime", "Search"]
