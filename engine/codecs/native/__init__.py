"""Direct calls into the C codec libraries, and the loops that numba compiles around them."""
