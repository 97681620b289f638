"""A call's arguments, taken apart."""
