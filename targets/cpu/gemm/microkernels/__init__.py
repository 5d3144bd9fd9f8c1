"""A file for each family of instructions. A `Machine` lists the micro-kernels that it has."""
