"""File formats: the HDF5 source backend, and a writer for each output format."""
