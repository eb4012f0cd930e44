"""Batches: one recipe applied to many sources."""
