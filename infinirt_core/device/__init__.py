"""Devices, streams, events, memory and kernels."""
