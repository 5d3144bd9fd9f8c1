"""Tensorkiln behind the interfaces of other projects."""
