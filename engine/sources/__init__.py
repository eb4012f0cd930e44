"""The format-neutral source interface, and the sources that need no file format."""
