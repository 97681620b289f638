from infinirt_core.conformance.suite import *  # noqa: F403
