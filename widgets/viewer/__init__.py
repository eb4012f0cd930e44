"""The viewer's widgets: image canvases, plots, tables and their display controls."""
