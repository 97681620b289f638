"""Reads PTX, for the backends that run it: the CPU and NVIDIA's GPUs."""
