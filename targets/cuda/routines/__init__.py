"""Parallel algorithms in place of the routines' own kernels, which are written for a few threads."""
