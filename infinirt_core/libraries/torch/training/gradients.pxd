# Compiled as it stands, since each replay runs it for every weight.
