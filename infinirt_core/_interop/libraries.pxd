# Compiled as it stands, since it runs for each array of another library.
