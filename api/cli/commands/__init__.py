"""The subcommands. Each file defines a click command named `command`."""
