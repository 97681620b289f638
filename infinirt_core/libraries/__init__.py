"""The built-in plugins for array libraries. Nothing imports one until its library is loaded."""
