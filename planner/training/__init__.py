"""Training a PyTorch model inside a memory budget."""
