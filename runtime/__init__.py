"""Loads and runs compiled models. It needs NumPy and nothing of the compiler."""
