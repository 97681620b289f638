"""Turns calls on streams into a recording."""
