# Compiled, so that neither Ctrl-C nor another thread can come between its steps.
