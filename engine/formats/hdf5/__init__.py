"""The HDF5 format: datasets and stacks as sources, their conventions, and the writer."""
