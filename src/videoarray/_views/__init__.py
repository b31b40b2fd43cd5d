"""A video as a dask array, an xarray object or a picture."""
