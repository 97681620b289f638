"""Watches PyTorch's operations, in a plain call and in a capture."""
