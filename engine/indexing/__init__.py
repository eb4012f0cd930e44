"""Selections: parsing them, resolving names and coordinates, and projecting them onto a chunk grid."""
