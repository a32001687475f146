"""Strategies that choose a schedule, to fit a budget."""
