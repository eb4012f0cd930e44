"""Blosc and Blosc2 containers, and decoding a subset of their blocks."""
