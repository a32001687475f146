"""A training step as data: its programs, its record, its trace and its plans."""
