"""Builds CUDA graphs from steps, and reads other libraries' graphs as steps."""
