"""Only for type checkers, which read the .pyi beside this."""
