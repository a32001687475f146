"""Strategies that choose where each buffer lives."""
