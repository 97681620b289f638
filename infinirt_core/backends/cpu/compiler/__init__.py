"""Translates PTX to the host's machine code. A warp is one vector of 32 lanes."""
