"""Follows PyTorch's operations as they are dispatched, in a capture or in the plain call before one."""
