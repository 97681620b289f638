"""CuPy's plugin. `hooks` is its entry point."""
