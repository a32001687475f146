"""Recording PyTorch operators, on real tensors or on fake ones."""
