"""The state of the window. The models do no I/O."""
