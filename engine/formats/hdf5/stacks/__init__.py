"""Builds one concatenated source from several HDF5 datasets or files."""
