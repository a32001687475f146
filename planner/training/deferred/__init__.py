"""Logits that are computed only when, and only as far as, something small is made of them."""
