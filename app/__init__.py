"""Entry points, the command line and the window."""
