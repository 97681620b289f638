"""Kernels for `torch.compile(backend="infinirt")`. Only that backend loads this package."""
