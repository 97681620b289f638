"""Native threads that share out host work, for the CPU backend and for staging transfers."""
