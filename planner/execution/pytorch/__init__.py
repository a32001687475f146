"""Plans applied to PyTorch. `optimize` goes from `capture` through `lowering` to `runners`."""
