"""Plans applied to PyTorch."""
