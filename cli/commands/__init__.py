"""The subcommands. Each file defines a click command named `command`.

`--help` imports them all, so each imports NumPy and the compiler only when it runs.
"""
