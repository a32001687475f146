"""Running a plan: replay, PyTorch and CuPy."""
