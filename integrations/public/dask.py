"""Runs a model over the rows of a Dask array or dataframe: `tensorkiln.dask.run`."""

try:
    from tensorkiln.integrations.dask.rows import run
except ModuleNotFoundError as error:
    if error.name != "dask":
        raise
    raise ModuleNotFoundError(
        "tensorkiln.dask needs Dask; install Tensorkiln with the extra `dask`", name="dask"
    ) from None

__all__ = ["run"]
