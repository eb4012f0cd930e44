"""Exports the named regions of a recipe in one pass over the source."""
