"""Fused groups to kernels, and the graph to the host program that calls them."""
