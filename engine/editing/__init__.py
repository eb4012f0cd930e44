"""The immutable values that the window's controls edit, and their conversion to a recipe."""
