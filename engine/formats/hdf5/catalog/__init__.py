"""Lists and describes the objects in an HDF5 file, and identifies its main data."""
