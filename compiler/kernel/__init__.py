"""The kernel IR: structured loops over buffers."""
