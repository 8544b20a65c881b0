"""Writes a model in forms that run without this package, and checks what was written."""
