"""The one matrix multiplication: [M, K] by [K, N], in tiles of MR rows by NR columns that stay in registers.

`formats` stores the operands as some micro-kernel reads them, and `driver` orders the tiles.
"""
