"""Capture, the node list, passes and replay."""
