"""Kernels' declarations, and packing a launch."""
