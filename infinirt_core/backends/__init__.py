"""Backends that ship with the core. They import only `infinirt_core.plugin`."""
