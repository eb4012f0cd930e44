"""The Zarr and OME-Zarr writers."""
