"""A pool of tensors that are requested up front and then placed together."""
