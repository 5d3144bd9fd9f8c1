"""Machines, and the way from kernel IR to their code."""
