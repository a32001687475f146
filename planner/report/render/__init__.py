"""Showing results as text, figures and pages. Nothing here plans, searches or reads a file."""
