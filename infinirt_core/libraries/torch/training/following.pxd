# Compiled as it stands, since a part of it runs at each replay.
