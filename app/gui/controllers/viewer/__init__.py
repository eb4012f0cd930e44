"""Keeps the viewer panes synchronized with the document."""
