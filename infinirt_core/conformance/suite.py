"""Every test and fixture of the kit, for `import *`. The importer supplies the `device` fixture."""

from infinirt_core.conformance.capabilities import *  # noqa: F403
from infinirt_core.conformance.capture import *  # noqa: F403
from infinirt_core.conformance.fixtures import *  # noqa: F403
from infinirt_core.conformance.kernels import *  # noqa: F403
from infinirt_core.conformance.lifetimes import *  # noqa: F403
from infinirt_core.conformance.memory import *  # noqa: F403
from infinirt_core.conformance.replay import *  # noqa: F403
from infinirt_core.conformance.serving import *  # noqa: F403
from infinirt_core.conformance.streams import *  # noqa: F403
