# Compiled as it stands, since it runs for each of a library's operations.
