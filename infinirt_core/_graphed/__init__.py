"""A cache of graphs behind an ordinary function."""
