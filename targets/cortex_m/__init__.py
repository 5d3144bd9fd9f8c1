"""Microcontrollers: one core with no caches, few registers and little memory. Code is plain loops, kept small."""
