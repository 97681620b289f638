"""Leaves out the host code of a file that does not compile as it is.

First goes what no kernel leads to. That is judged by name, so a name keeps all its overloads and
specialisations. Then goes what the compiler rejects. It leaves a placeholder, so that a kernel which does
need it fails to compile, and never falls back on another meaning of the name.
"""
