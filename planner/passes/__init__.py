"""Functions from a trace to a leaner trace."""
