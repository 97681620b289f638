"""`graphed` for modules and functions that take and return PyTorch's tensors."""
