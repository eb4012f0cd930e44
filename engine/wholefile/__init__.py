"""Plans the cut of a whole file of any format: which axes are shared, and what becomes of each object."""
