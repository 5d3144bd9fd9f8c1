"""The `tensorkiln` command."""
