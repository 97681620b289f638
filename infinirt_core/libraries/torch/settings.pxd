# Compiled as it stands, since it runs at each graphed call.
