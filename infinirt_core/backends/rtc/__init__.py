"""Compiles CUDA C at run time, with NVRTC or a vendor's compiler that has its shape."""
