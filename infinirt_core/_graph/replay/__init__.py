"""Turns a recording into launches."""
