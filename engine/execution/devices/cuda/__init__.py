"""The CUDA backend. `installation` and `startup` are cheap to import, and only `startup` loads CuPy."""
