"""infinirt on OpenCL, through pyopencl: the plugin guide's worked example."""

from .devices import *  # noqa: F403
from .graphs import *  # noqa: F403
from .kernels import *  # noqa: F403
from .memory import *  # noqa: F403
from .streams import *  # noqa: F403

interface_version = (1, 1)
