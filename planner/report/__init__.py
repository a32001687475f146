"""Evaluating strategies, and showing the results."""
