"""Byte-level file access: reads by offset, atomic writes and locks."""
