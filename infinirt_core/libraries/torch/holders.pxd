# Compiled as it stands, since it runs for each tensor of a launch.
