# Compiled as it stands, since it runs for each node of a graph that is read.
