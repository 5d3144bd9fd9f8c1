"""Compiling, the cache and custom operators: the one place that joins the compiler, the targets and the runtime."""
