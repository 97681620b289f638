"""Follows the Python state that a call reads and writes."""
