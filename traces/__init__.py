"""Recorded traces, with the networks and the script that make them."""
