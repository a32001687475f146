"""Proving a plan on memory, on the host or on a GPU."""
