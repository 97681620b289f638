"""Capture, the node list, passes and replay."""

from infinirt_core.device.stream import provide_capture
from infinirt_core.graph.capture import Capture

provide_capture(Capture)
