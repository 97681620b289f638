"""The optimiser. Each pass changes only the time that a replay takes."""
