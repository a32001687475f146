"""Traces from live code."""
