"""Confines model-written code, and limits its time, memory and output.

`supervisor`, `landlock`, `seccomp` and `startup/sitecustomize` run without the rest of evograft, so
they import only the standard library and, relatively, each other.
"""
