"""What a graphed call needs in order to differentiate, and to step an optimiser."""
