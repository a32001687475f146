"""Figures, drawn with matplotlib. `planner.report.figures` has the public ones."""
