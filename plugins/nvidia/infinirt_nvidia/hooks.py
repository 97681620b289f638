"""The plugin itself: pluggy finds the hooks among this module's names."""

from infinirt_nvidia.foreign import *  # noqa: F403
from infinirt_nvidia.graphs import *  # noqa: F403
from infinirt_nvidia.modules import *  # noqa: F403
from infinirt_nvidia.runtime import *  # noqa: F403
from infinirt_nvidia.sharing import *  # noqa: F403

interface_version = (1, 0)
