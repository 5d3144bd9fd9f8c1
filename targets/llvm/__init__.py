"""Kernel IR to a linked image, through LLVM."""
