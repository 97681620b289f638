"""Graphs: recording, the passes and replay."""
