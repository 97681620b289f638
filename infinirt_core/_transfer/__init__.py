"""Copies and fills between regions and host arrays."""
