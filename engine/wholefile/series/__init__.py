"""Joins a series of files along an existing axis, as one file."""
