# Compiled, with nothing to declare.
