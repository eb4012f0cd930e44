"""The HDF5 writers."""
