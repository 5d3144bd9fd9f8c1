"""Imperative kernels that operators share: recurrences, strings and lookups."""
