"""Parses, decodes and encodes stored chunks. All devices and writers share this package."""
