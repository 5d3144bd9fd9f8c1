"""Kernel IR to PTX, through Numba."""
