# Compiled as it stands, since it looks at each tensor of an optimiser's operations.
