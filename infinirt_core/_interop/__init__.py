"""Memory of other libraries and processes."""
