"""`scheduler=ADDRESS`: work on a Dask cluster."""
