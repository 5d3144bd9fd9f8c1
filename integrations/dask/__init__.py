"""Runs a model over the rows of Dask's collections."""
