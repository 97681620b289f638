"""Every test and fixture of the kit, for `import *`. The importer supplies the `device` fixture."""

# Tests run in this order, which puts each subject after those that it rests on.
# ruff: noqa: F403, I001
from infinirt_core.conformance.fixtures import *
from infinirt_core.conformance.basics import *
from infinirt_core.conformance.memory import *
from infinirt_core.conformance.streams import *
from infinirt_core.conformance.peers import *
from infinirt_core.conformance.replay import *
from infinirt_core.conformance.kernels import *
from infinirt_core.conformance.capture import *
from infinirt_core.conformance.lifetimes import *
from infinirt_core.conformance.capabilities import *
from infinirt_core.conformance.serving import *
