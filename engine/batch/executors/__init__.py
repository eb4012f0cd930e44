"""Runs a batch's tasks in this thread, in worker processes or on a Dask cluster."""
