# Compiled; nothing here is called from other compiled modules.
