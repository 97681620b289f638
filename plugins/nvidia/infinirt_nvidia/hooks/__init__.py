"""The plugin itself: pluggy finds the hooks among this module's names."""

from infinirt_nvidia.hooks.device import *  # noqa: F403
from infinirt_nvidia.hooks.graphs import *  # noqa: F403
from infinirt_nvidia.hooks.libraries import *  # noqa: F403
from infinirt_nvidia.hooks.memory import *  # noqa: F403
from infinirt_nvidia.hooks.modules import *  # noqa: F403

interface_version = (1, 4)
