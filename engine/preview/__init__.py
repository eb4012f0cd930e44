"""What a viewer needs from the engine: the images, plots and statistics of a view."""
